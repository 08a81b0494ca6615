"""Turns a sparse mask of columns and diagonals into lists of key blocks and single keys."""

import itertools

from torch import Tensor

from kernmill.compiler.specs.spec import Scalar, op

_LISTS = ("block_count", "block_offset", "column_count", "column_index")


@op(
    types={
        "block_count": "i32[seqs, heads, rows]",
        "block_offset": "i32[seqs, heads, rows, most_blocks]",
        "column_count": "i32[seqs, heads, rows]",
        "column_index": "i32[seqs, heads, rows, columns]",
        "q_lens": "i32[seqs]",
        "kv_lens": "i32[seqs]",
        "verticals": "i32[seqs, heads, columns]",
        "slashes": "i32[seqs, heads, diagonals]",
        "vertical_counts": "i32[heads]",
        "slash_counts": "i32[heads]",
    },
    dynamic=("seqs", "heads", "rows", "columns", "diagonals", "most_blocks"),
    scalars={"height": Scalar("i32", positive=True), "width": Scalar("i32", positive=True)},
    writes=_LISTS,
)
def _vertical_slash(
    block_count: Tensor,
    block_offset: Tensor,
    column_count: Tensor,
    column_index: Tensor,
    q_lens: Tensor,
    kv_lens: Tensor,
    verticals: Tensor,
    slashes: Tensor,
    vertical_counts: Tensor | None = None,
    slash_counts: Tensor | None = None,
    *,
    height: int = 64,
    width: int = 64,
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
