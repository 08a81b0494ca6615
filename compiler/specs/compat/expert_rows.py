"""The forms in which engines list each expert's rows. Row r is choice r % k of token r // k."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.moe import MAX_EXPERTS, check_expert_count
from kernmill.compiler.specs.routing import check_count, routing_rules, select_experts
from kernmill.compiler.specs.spec import Count, Inference, op


@op(dynamic=("tokens",), rules=routing_rules)
def _route(
    logits: Annotated[Tensor, "T[tokens, experts]"],
    weights: Annotated[Tensor, "f32[tokens, k]", "written"],
    ids: Annotated[Tensor, "index[tokens, k]", "written"],
    places: Annotated[Tensor, "i32[tokens, k]", "written"],
    *,
    scoring: str,
    renormalize: bool,
    bias: Annotated[Tensor | None, "float[experts]"] = None,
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
    dynamic=("tokens", "room", "blocks"),
    rules=lambda call: check_count("experts", call.args["experts"], MAX_EXPERTS),
)
def _align_blocks(
    ids: Annotated[Tensor, "index[tokens, k]"],
    experts: int,
    block_size: Count,
    sorted_rows: Annotated[Tensor, "i32[room]", "written"],
    block_experts: Annotated[Tensor, "i32[blocks]", "written"],
    total: Annotated[Tensor, "i32[1]", "written"],
    expert_map: Annotated[Tensor | None, "index[all_experts]"] = None,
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


@op(dynamic=("tokens", "rows"), rules=_problems_rules)
def _expert_problems(
    ids: Annotated[Tensor, "index[tokens, k]"],
    offsets: Annotated[Tensor, "index[experts+1]", "written"],
    first_sizes: Annotated[Tensor, "i32[experts, 3]", "written"],
    second_sizes: Annotated[Tensor, "i32[experts, 3]", "written"],
    sources: Annotated[Tensor, "i32[rows]", "written"],
    positions: Annotated[Tensor, "i32[rows]", "written"],
    inner: Count,
    hidden: Count,
    scale_offsets: Annotated[Tensor | None, "index[experts+1]", "written"] = None,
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


@op(dynamic=("room", "blocks", "rows"))
def _ids_of_blocks(
    sorted_rows: Annotated[Tensor, "i32[room]"],
    block_experts: Annotated[Tensor, "i32[blocks]"],
    total: Annotated[Tensor, "i32[1]"],
    ids: Annotated[Tensor, "i32[rows]", "written"],
    block_size: Count,
) -> None:
    """Undoes `_align_blocks`. A row that is not listed gets -1."""
    rows = sorted_rows[: int(total)]
    listed = ((rows >= 0) & (rows < len(ids))).nonzero()[:, 0]
    ids[:] = -1
    ids[sorted_rows[listed]] = block_experts[listed // block_size]
