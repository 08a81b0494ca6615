"""The one place that decides the order of a sum: which kernel adds it up, and in how many parts.

The order depends on the call's sizes, lengths, and count of SMs or threads, so results repeat.
"""

from typing import NamedTuple, Self

from kernmill.runtime.dtypes import WeightType
from kernmill.targets import Target
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most

_MOST_K_BLOCKS = 4096  # Stream-K counts in 32 bits.
UNSORTED_TOKENS = 1  # Up to so many, a GPU has a GEMV for each choice of an expert, and no sort.


def gemv_rows(*, grouped: bool, wgmma: bool = False, sparse: bool = False) -> int:
    """Up to so many rows, or so many an expert, a GPU takes its GEMV, whose warps split K."""
    if grouped or not wgmma:
        return 16 if grouped else 32
    return 8 if sparse else 16  # mma.sp takes x in small pieces, which are slow to load.


def routed_gemv_rows(experts: int, shortest_k: int, bits: int) -> int:
    """The same on Hopper for a mean, where the GEMV reads a hot expert again and again."""
    return 8 if experts <= 16 else 1 if shortest_k <= 512 and bits > 4 else 4


def cpu_gemv_rows(target: Target, weight: WeightType | None, integers: bool) -> int:
    """Up to so many rows of a tile, a CPU takes its GEMV. `weight` is None for a tensor."""
    if weight is None:
        return 16
    if not integers:
        return target.vector_registers // 4
    if target.isa == "avx512" and not target.dot_products:
        return 2  # Each accumulator takes two registers, which leaves too few for decoding.
    is_quick = weight.element.is_integer and weight.bits == 4 and not weight.spec.super_scales
    return 16 if is_quick else 4  # To unpack.


def cpu_vector_rows(gemv_rows: int, experts: int, *, grouped: bool) -> int:
    """More take a CPU's matrix unit. Some experts get far more than their share."""
    return max(gemv_rows, 8) // 2 * experts if grouped else max(gemv_rows, 8)


def cpu_k_chunk(on_matrices: bool, in_bytes: bool, staged: bool) -> int:
    """The most columns whose products a CPU sums before it applies a scale."""
    return 128 if staged else 512 if on_matrices else 256 if in_bytes else 1024


def gemv_k_splits(wanted: int, k: int, shortest: int) -> int:
    """The warps of a GEMV's block that share out K."""
    return min(wanted, ceil_div(k, shortest))


class StreamK(NamedTuple):
    """How a GPU's GEMM splits K, for the tiles that its whole waves leave over."""

    k_blocks: int
    splits: int  # The most parts of a tile, if they are equal.
    stagger: int | None  # The K blocks that it must save to cut the tiles in different places.

    @classmethod
    def of(cls, k_blocks: int, splits: int, stagger: int | None, *, grouped: bool) -> Self:
        """An expert's rows come in any order, so all its tiles must sum alike."""
        may_split = not grouped and k_blocks <= _MOST_K_BLOCKS
        return cls(k_blocks, max(1, min(splits, k_blocks)) if may_split else 1, stagger)

    def workers(self, tiles: Size, available: Size) -> Size:
        """How many share out `tiles`, which are fewer than those available."""
        splits = least(div(available, most(tiles, 1)), self.splits)
        if self.stagger is None:
            return tiles * splits
        saving = self.k_blocks * (available - tiles * splits) - self.stagger * available * splits
        staggers = at_most(available, tiles * self.splits) * at_most(0, saving)
        return most(tiles * splits, available * staggers)


def kv_splits(wanted: Size, keys: Size, shortest: int, limit: Size) -> Size:
    """Of attention's `keys` in one sequence, at most, where `wanted` would fill the machine.

    A GPU's scheduler picks each sequence's count up to this, from the batch's lengths.
    """
    return most(1, least(wanted, least(ceil_div(keys, shortest), limit)))
