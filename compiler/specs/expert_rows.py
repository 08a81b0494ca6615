"""The forms in which engines list each expert's rows. Row r is choice r % k of token r // k."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernmill.compiler.specs.moe import MAX_EXPERTS, check_expert_count
from kernmill.compiler.specs.routing import check_count
from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import WeightType

_SIZE = Scalar("i32", positive=True)


@op(
    types={
        "ids": "index[tokens, k]",
        "sorted_rows": "i32[room]",
        "block_experts": "i32[blocks]",
        "total": "i32[1]",
        "expert_map": "index[all_experts]",
    },
    dynamic=("tokens", "room", "blocks"),
    scalars={"block_size": _SIZE},
    writes=("sorted_rows", "block_experts", "total"),
    rules=lambda call: check_count("experts", call.args["experts"], MAX_EXPERTS),
)
def _align_blocks(
    ids: Tensor,
    experts: int,
    block_size: int,
    sorted_rows: Tensor,
    block_experts: Tensor,
    total: Tensor,
    expert_map: Tensor | None = None,
) -> None:
    """Lists the rows by expert, padded to whole blocks with the count of all rows."""
    local = ids.flatten().where(ids.flatten() < experts, -1)
    local = local if expert_map is None else expert_map[local].where(local >= 0, -1)
    sorted_rows[:], block_experts[:], block = len(local), 0, 0
    for expert in range(experts):
        for rows in (local == expert).nonzero()[:, 0].split(block_size):
            if len(rows):
                sorted_rows[block * block_size :][: len(rows)], block_experts[block] = rows, expert
                block += 1
    total[0] = block * block_size


def _problems_rules(call: Inference) -> None:
    check_expert_count(call, "offsets")
    rows = call.sizes["tokens"] * call.sizes["k"]
    call.equal(rows, call.sizes["rows"], "positions: expected size {}, as ids has, got {}")


@op(
    types={
        "ids": "index[tokens, k]",
        "first_sizes": "i32[experts, 3]",
        "second_sizes": "i32[experts, 3]",
        "offsets": "index[experts+1]",
        "sources": "i32[rows]",
        "positions": "i32[rows]",
        "scale_offsets": "index[experts+1]",
    },
    dynamic=("tokens", "rows"),
    scalars={"inner": _SIZE, "hidden": _SIZE},
    writes=("offsets", "first_sizes", "second_sizes", "sources", "positions", "scale_offsets"),
    rules=_problems_rules,
)
def _expert_problems(
    ids: Tensor,
    offsets: Tensor,
    first_sizes: Tensor,
    second_sizes: Tensor,
    sources: Tensor,
    positions: Tensor,
    inner: int,
    hidden: int,
    scale_offsets: Tensor | None = None,
) -> None:
    """Sorts the rows by expert, and gives (m, n, k) of each expert's two products."""
    flat, experts = ids.flatten(), len(first_sizes)
    counts = flat[flat >= 0].bincount(minlength=experts)
    order = flat.argsort(stable=True)[int((flat < 0).sum()) :]
    offsets[0], offsets[1:] = 0, counts.cumsum(0)
    sources[: len(order)], positions[:] = order // ids.shape[1], len(order)
    positions[order] = torch.arange(len(order), dtype=torch.int32)
    m = int(scale_offsets is None and len(flat) <= 64)  # Few rows swap places with n.
    for sizes, n, k in ((first_sizes, 2 * inner, hidden), (second_sizes, hidden, inner)):
        sizes[:, m], sizes[:, 1 - m], sizes[:, 2] = counts, n, k
    if scale_offsets is not None:
        scale_offsets[0], scale_offsets[1:] = 0, ((counts + 127) // 128 * 128).cumsum(0)


@op(
    types={
        "sorted_rows": "i32[room]",
        "block_experts": "i32[blocks]",
        "total": "i32[1]",
        "ids": "i32[rows]",
    },
    dynamic=("room", "blocks", "rows"),
    scalars={"block_size": _SIZE},
    writes=("ids",),
)
def _ids_of_blocks(
    sorted_rows: Tensor, block_experts: Tensor, total: Tensor, ids: Tensor, block_size: int
) -> None:
    """Undoes `_align_blocks`. A row that is not listed gets -1."""
    listed = (sorted_rows[: int(total)] < len(ids)).nonzero()[:, 0]
    ids[:] = -1
    ids[sorted_rows[listed]] = block_experts[listed // block_size]


_RANGES = {"starts": "index[experts]", "sizes": "i32[experts, 3]"}


def _ranges(starts: Tensor, counts: Tensor) -> Iterator[slice]:
    return map(slice, starts.tolist(), (starts + counts).tolist())


def _ranged_rules(call: Inference) -> None:
    check_expert_count(call, "weight")
    x, weight = call.args["x"], call.args["weight"]
    if (x.dtype == "fp8") != (call.args["x_scale"] is not None):
        raise ArgumentError(f"x_scale: expected one for fp8 and only then, and x is {x}")
    if x.dtype == "fp8" and not (isinstance(weight, WeightType) and weight.format == "fp8"):
        raise ArgumentError(f"weight: expected an fp8 Weight for {x}, got {weight}")


@op(
    types={
        "y": "T[rows, n]",
        "x": "T|fp8[rows, k]",
        "weight": "T[experts, n, k]",
        **_RANGES,
        "x_scale": "f32[rows, 1]",
    },
    dynamic=("rows",),
    writes=("y",),
    pinned=("weight",),
    quantizable=("weight",),
    rules=_ranged_rules,
    heavy=True,
)
def _ranged_linear(
    x: Tensor,
    weight: Tensor,
    starts: Tensor,
    sizes: Tensor,
    y: Tensor,
    x_scale: Tensor | None = None,
) -> None:
    """`linear` of a range of rows for each expert. Its sizes are (rows, n, k) or (n, rows, k)."""
    counts = sizes[:, :2].sum(1) - y.shape[1]
    for expert, rows in enumerate(_ranges(starts, counts)):
        scaled = x[rows].float() * (1 if x_scale is None else x_scale[rows])
        y[rows] = scaled @ weight[expert].float().T


def _fp4_rules(call: Inference) -> None:
    k, columns = 2 * call.sizes["pairs"], call.sizes["columns"]
    if k % 16 or columns != -(-k // 64) * 4:
        raise ArgumentError(f"scales: expected one for every 16 of {k}, in fours, got {columns}")


@op(
    types={
        "codes": "u8[rows, pairs]",
        "scales": "fp8[scale_rows, columns]",
        **_RANGES,
        "scale_starts": "index[experts]",
        "x": "T[rows, 2*pairs]",
    },
    dynamic=("rows", "scale_rows"),
    writes=("x",),
    rules=_fp4_rules,
)
def _widen_ranges(
    codes: Tensor, scales: Tensor, starts: Tensor, sizes: Tensor, scale_starts: Tensor, x: Tensor
) -> None:
    """Each expert's rows of NVFP4 as floats, which is exact. The scales are swizzled."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    block = torch.arange(x.shape[1]) // 16
    for first, rows in zip(scale_starts, _ranges(starts, sizes[:, 0]), strict=True):
        m = first + torch.arange(rows.stop - rows.start)[:, None]
        tile = m // 128 * (scales.shape[1] // 4) + block // 4
        place = tile * 512 + m % 32 * 16 + m // 32 % 4 * 4 + block % 4
        x[rows] = values[rows] * scales.float().flatten()[place]
