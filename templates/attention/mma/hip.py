"""Sizes the mma kernel for AMD's waves.

Keys reach shared memory through registers, so a deeper pipeline would hide no latency. A block has
one small stage instead, and other blocks work while it waits.
"""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.attention import mma
from kernmill.templates.attention.config import Config, Shape

_STATIC_BYTES = 1024  # Of shared memory, beside the scratch.
_MOST_RESIDENT = 4


def unmet(shape: Shape, target: Target) -> Iterator[str]:
    yield from mma.layout_unmet(shape)
    if not any(_fitting(shape, target)):
        yield f"needs more shared memory for such heads than {target.name} has"


def config(shape: Shape, target: Target) -> Config:
    return next(_fitting(shape, target))


def _fitting(shape: Shape, target: Target) -> Iterator[Config]:
    is_small = DTYPES[shape.cache_dtype].size == 1 and not (shape.mixed or shape.is_wide)
    for keys in (64, 32, 16) if is_small else (32, 16):
        if (found := _config(shape, target, keys)).scratch + _STATIC_BYTES <= target.shared_bytes:
            yield found


def _warps(shape: Shape, target: Target, keys: int) -> tuple[int, int, int]:
    """Those that share out rows, keys and columns. Twins differ in their rows."""
    twins, has_many_rows = target.warp // 32, shape.mixed or shape.group > 16
    if shape.is_wide:
        return 2 if has_many_rows else twins, 1, 4
    if twins == 1 and max(shape.head_size, shape.value_size) > 128:  # A lane has 256 registers.
        return 4 if shape.mixed else 1, 1, 2
    return (4 * twins, 1, 1) if shape.mixed else (twins, min(2, keys // 16), 1)


def _config(shape: Shape, target: Target, keys: int) -> Config:
    row_warps, key_warps, column_warps = _warps(shape, target, keys)
    warps = row_warps * key_warps * column_warps
    cut = mma.Cut(shape, mma.Pipeline(keys, stages=1), warps, row_warps, column_warps)
    scratch = cut.smem_for(shares=key_warps)
    resident = max(1, min(target.shared_bytes // (scratch + _STATIC_BYTES), _MOST_RESIDENT))
    return cut.config(resident, scratch, {"uses_fragments": True, "merged_rows": 16})
