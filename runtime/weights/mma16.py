"""The layout "mma16.v1", for NVIDIA's tensor cores. A block stands for 64 columns."""

from kernmill.runtime.dtypes import Part, WeightType
from kernmill.runtime.weights.tiling import Tiling, side_by_side

# By the width of a code. Each lane of a warp reads its part of mma's A operands at once. Bytes lie
# in cores of 8 rows by 16 instead, which wgmma reads from shared memory as they are.
_DENSE = {
    1: Tiling(n=(2, 8), k=(2, 4, 4, 2), order=(1, 3, 5, 4, 2, 0)),
    2: Tiling(n=(2, 8), k=(2, 4, 4, 2), order=(1, 3, 2, 5, 4, 0)),
    4: Tiling(n=(2, 8), k=(2, 4, 4, 2), order=(1, 3, 2, 0, 5, 4)),
    8: Tiling(n=(2, 8), k=(4, 16), order=(0, 2, 1, 3)),
}
_SPARSE = {
    4: Tiling(n=(2, 8), k=(4, 4), order=(1, 2, 0, 3)),  # The positions.
    8: Tiling(n=(2, 8), k=(2, 16), order=(0, 2, 1, 3)),
    16: Tiling(n=(2, 8), k=(2, 2, 4, 2), order=(2, 1, 4, 3, 0, 5)),
}


def tiling(weight: WeightType, part: Part) -> Tiling:
    if part.per != "column":
        return side_by_side(part.bits)
    return (_SPARSE if weight.sparse else _DENSE)[part.bits]
