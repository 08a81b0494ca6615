"""Sizes the mma kernel for AMD's waves.

Keys reach shared memory through registers, so a deeper pipeline would hide no latency. A block has
one small stage instead, and other blocks work while it waits.
"""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.attention import mma
from kernmill.templates.attention.config import Problem

_STATIC_BYTES = 1024  # Of shared memory, beside the scratch.
_MOST_RESIDENT = 4


def unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from mma.layout_unmet(problem)
    if not any(_fitting(problem, target)):
        yield f"needs more shared memory for such heads than {target.name} has"


def config(problem: Problem, target: Target) -> mma.MmaConfig:
    tiling = next(_fitting(problem, target))
    fitting = target.shared_bytes // (tiling.scratch + _STATIC_BYTES)
    return tiling.config(resident=min(fitting, _MOST_RESIDENT))


def _fitting(problem: Problem, target: Target) -> Iterator[mma.Tiling]:
    is_small = problem.cached_bytes == 1 and not (problem.mixed or problem.is_wide)
    for keys in (64, 32, 16) if is_small else (32, 16):
        rows, key_warps, columns = _warps(problem, target, keys)
        pipeline, warps = mma.Pipeline(keys, stages=1), rows * key_warps * columns
        tiling = mma.Tiling(problem, pipeline, warps, rows, columns, merges_by_warp=True)
        if tiling.fits(target):
            yield tiling


def _warps(problem: Problem, target: Target, keys: int) -> tuple[int, int, int]:
    """Those that share out rows, keys and columns. Twins differ in their rows."""
    twins, has_many_rows = target.warp // 32, problem.mixed or problem.group > 16
    if problem.is_wide:
        return 2 if has_many_rows else twins, 1, 4
    if twins == 1 and max(problem.head_size, problem.value_size) > 128:  # A lane has 256 registers.
        return 4 if problem.mixed else 1, 1, 2
    return (4 * twins, 1, 1) if problem.mixed else (twins, min(2, keys // 16), 1)
