"""The layout "mma16.v1", for NVIDIA's tensor cores."""

from kernmill.runtime.dtypes import Part, WeightType
from kernmill.runtime.tiling import SIDE_BY_SIDE, Tiling

# Each lane of a warp reads the bytes that are its part of mma.sync's A operands.
_FRAGMENTS = Tiling(n=(2, 8), k=(2, 4, 4, 2), order=(1, 3, 2, 0, 5, 4))
# Cores of 8 rows by 16 bytes, which wgmma reads from shared memory as they are.
_CORES = Tiling(n=(2, 8), k=(4, 16), order=(0, 2, 1, 3))


def tiling(weight: WeightType, part: Part) -> Tiling:
    if part.name not in ("codes", "high", "positions"):
        return SIDE_BY_SIDE
    return _CORES if part.bits >= 8 else _FRAGMENTS
