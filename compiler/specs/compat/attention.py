"""Attention on vLLM's layouts, and the lists of keys that its sparse attention takes."""

import itertools
from typing import Annotated, Any

from torch import Tensor

from kernmill.compiler.specs.attention import (
    _attention,
    attention_op,
    attention_rules,
    paged_attention,
)
from kernmill.compiler.specs.attention_merge import merge_attention, merge_facts
from kernmill.compiler.specs.compat.kv_cache import SPLIT_CACHES, split_rules, unsplit
from kernmill.compiler.specs.kv_cache import SCALE_TENSORS
from kernmill.compiler.specs.spec import Count, Inference, op


def _split_rules(call: Inference) -> None:
    split_rules(call)
    call.sizes["value_size"] = call.sizes["head_size"]
    attention_rules(call)


@attention_op(
    results={"out": paged_attention.results["out"]},
    dynamic=paged_attention.dynamic,
    rules=_split_rules,
)
def _split_attention(
    q: Annotated[Tensor, "T[tokens, heads, head_size]"],
    k_cache: Annotated[Tensor, SPLIT_CACHES["k_cache"], "pinned"],
    v_cache: Annotated[Tensor, SPLIT_CACHES["v_cache"], "pinned"],
    block_table: Annotated[Tensor, "index[seqs, pages]"],
    seq_lens: Annotated[Tensor, "index[seqs]"],
    chunk: int,
    *,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
    **options: Any,
) -> Tensor:
    """Decode on the x-split layout, which may be block-sparse."""
    keys, values = unsplit(k_cache, v_cache, q.shape[2], chunk)
    options |= {"block_table": block_table, "k_scales": k_scales, "v_scales": v_scales}
    return _attention.definition(q, keys.flatten(3), seq_lens, v_cache=values, **options)


@op(**merge_facts("f32[heads, tokens]"))
def _merge_heads_first(
    x: Tensor, x_lse: Tensor, y: Tensor, y_lse: Tensor, *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`merge_attention` with transposed LSEs."""
    out, lse = merge_attention.definition(x, x_lse.T, y, y_lse.T, return_lse=True)
    return (out, lse.T) if return_lse else out


@op(dynamic=("seqs", "heads", "rows", "columns", "diagonals", "most_blocks"))
def _vertical_slash(
    block_count: Annotated[Tensor, "i32[seqs, heads, rows]", "written"],
    block_offset: Annotated[Tensor, "i32[seqs, heads, rows, most_blocks]", "written"],
    column_count: Annotated[Tensor, "i32[seqs, heads, rows]", "written"],
    column_index: Annotated[Tensor, "i32[seqs, heads, rows, columns]", "written"],
    q_lens: Annotated[Tensor, "i32[seqs]"],
    kv_lens: Annotated[Tensor, "i32[seqs]"],
    verticals: Annotated[Tensor, "i32[seqs, heads, columns]"],
    slashes: Annotated[Tensor, "i32[seqs, heads, diagonals]"],
    vertical_counts: Annotated[Tensor | None, "i32[heads]"] = None,
    slash_counts: Annotated[Tensor | None, "i32[heads]"] = None,
    *,
    height: Count = 64,
    width: Count = 64,
    causal: bool = True,
) -> None:
    """For each `height` queries, list the blocks of `width` keys that cover their diagonals.

    Columns outside those blocks are listed singly. Columns rise, diagonals' distances fall, and a
    head uses the first so many of each. Rows past a sequence's queries are left as they are.
    """
    for seq, head, row in itertools.product(*map(range, block_count.shape)):
        first, queries, keys = row * height, int(q_lens[seq]), int(kv_lens[seq])
        if first >= queries:
            continue
        columns, diagonals = (
            values[seq, head, : None if counts is None else counts[head]].tolist()
            for values, counts in ((verticals, vertical_counts), (slashes, slash_counts))
        )
        top = first + height + keys - queries * causal
        parked = top if causal else keys
        spans = _spans(diagonals, top, height, None if causal else first)
        spans = spans or [[parked, parked + width]]
        blocks = [key for low, high in spans for key in range(low, min(high, keys), width)]
        reach = spans[-1][1] if causal else max(keys, spans[-1][1])
        singles = [c for c in columns if c < reach and not any(a <= c < b for a, b in spans)]
        place = seq, head, row
        block_count[place], column_count[place] = len(blocks), len(singles)
        block_offset[place][: len(blocks)] = block_offset.new_tensor(blocks)
        column_index[place][: len(singles)] = column_index.new_tensor(singles)


def _spans(diagonals: list[int], top: int, height: int, nearest: int | None) -> list[list[int]]:
    """The ranges of keys that the diagonals cross, joined where they touch."""
    crossing = [distance for distance in diagonals if distance < top] or diagonals[-1:]
    spans: list[list[int]] = []
    for distance in crossing:
        if distance > top or (spans and nearest is not None and distance < nearest):
            break
        end = max(top - distance, height)
        if not spans or end > spans[-1][1] + height:
            spans.append([end - height, end])
        elif end > spans[-1][1]:
            spans[-1][1] += height
    return spans
