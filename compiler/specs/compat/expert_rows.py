"""The forms in which engines list each expert's rows. Row r is choice r % k of token r // k."""

import torch
from torch import Tensor

from kernmill.compiler.specs.moe import MAX_EXPERTS, check_expert_count
from kernmill.compiler.specs.routing import check_count, routing_rules, select_experts
from kernmill.compiler.specs.spec import Inference, Scalar, op

_SIZE = Scalar("i32", positive=True)


@op(
    types={
        "logits": "T[tokens, experts]",
        "weights": "f32[tokens, k]",
        "ids": "index[tokens, k]",
        "places": "i32[tokens, k]",
        "bias": "float[experts]",
    },
    dynamic=("tokens",),
    writes=("weights", "ids", "places"),
    rules=routing_rules,
)
def _route(
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    places: Tensor,
    *,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None = None,
) -> None:
    """`select_experts` in place. `places` gets each choice's position in a [k, tokens] matrix.

    As in vLLM, sigmoids rank as they are rounded.
    """
    if scoring == "sigmoid" and bias is None:
        bias = logits.new_zeros(logits.shape[1])
    tokens, k = ids.shape
    weights[:], ids[:] = select_experts.definition(
        logits, k, scoring=scoring, bias=bias, renormalize=renormalize
    )
    places[:] = torch.arange(k * tokens).view(k, tokens).T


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
    swaps = scale_offsets is None and len(flat) <= 64  # Few rows swap places with n.
    for sizes, n, k in ((first_sizes, 2 * inner, hidden), (second_sizes, hidden, inner)):
        sizes[:] = torch.tensor([(n, m, k) if swaps else (m, n, k) for m in counts.tolist()])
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
    rows = sorted_rows[: int(total)]
    listed = ((rows >= 0) & (rows < len(ids))).nonzero()[:, 0]
    ids[:] = -1
    ids[sorted_rows[listed]] = block_experts[listed // block_size]
