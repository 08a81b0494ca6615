"""The layout "panel16.v1", for CPUs."""

from kernmill.runtime.dtypes import Part, WeightType
from kernmill.runtime.weights.tiling import Tiling, side_by_side

# A row has a 32-bit lane. Its bytes, or the same bits of each, are consecutive columns, which is
# what the dot products of VNNI, AMX and NEON take.
_BY_BITS = {
    1: Tiling(n=(16,), k=(1, 8, 4), order=(1, 0, 3, 2)),
    2: Tiling(n=(16,), k=(2, 4, 4), order=(1, 0, 3, 2)),
    4: Tiling(n=(16,), k=(4, 2, 4), order=(1, 0, 3, 2)),
    8: Tiling(n=(16,), k=(8, 4), order=(1, 0, 2)),
}
# Those of a sparse weight also cover 32 columns.
_SPARSE = {
    ("codes", 8): Tiling(n=(16,), k=(4, 4), order=(1, 0, 2)),
    ("codes", 16): Tiling(n=(16,), k=(8, 2), order=(1, 0, 2)),
    ("positions", 4): Tiling(n=(16,), k=(8,), order=(0, 1)),
}


def tiling(weight: WeightType, part: Part) -> Tiling:
    if weight.sparse:
        return _SPARSE.get((part.name, part.bits), side_by_side(part.bits))
    return _BY_BITS[part.bits] if part.name in ("codes", "high") else side_by_side(part.bits)
