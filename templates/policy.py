"""The one place that decides the order of a sum: which kernel adds it up, and in how many parts.

The order depends on the call's sizes and its count of SMs, and on nothing else, so results repeat.
"""

from kernmill.templates.symbolic import Size, ceil_div, div, least, most

_MOST_K_SPLITS = 8


def gemv_rows(*, grouped: bool, wgmma: bool = False, sparse: bool = False) -> int:
    """Up to so many rows, or so many an expert, a GPU takes its GEMV, whose warps split K."""
    if grouped or not wgmma:
        return 16 if grouped else 32
    return 8 if sparse else 16  # mma.sp takes x in small pieces, which are slow to load.


def gemv_k_splits(wanted: int, k: int, shortest: int) -> int:
    """The warps of a GEMV's block that share out K."""
    return min(wanted, ceil_div(k, shortest))


def most_k_splits(k: int, shortest: int, *, grouped: bool) -> int:
    """Among a GEMM's blocks. An expert's rows come in any order, so its tiles must sum alike."""
    return 1 if grouped else max(1, min(_MOST_K_SPLITS, k // shortest))


def k_splits(tiles: Size, blocks: Size, limit: int) -> Size:
    """As many as keep `blocks` busy."""
    return most(1, least(div(blocks, most(tiles, 1)), limit)) if limit > 1 else 1
