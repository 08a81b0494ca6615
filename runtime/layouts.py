"""How a quantized weight's codes, scales and zero points lie in memory.

A layout's name is stored in artifacts, so its meaning never changes: a new order gets a new name.
Codes are unsigned, and two 4-bit codes share a byte with the first in the low half.

- "plain": codes [E, N, K], scales and zero points [E, N, groups].
- The others cut the matrix into panels of 16 rows, and panels into blocks along K: codes
  [E, panels, blocks, bytes], scales and zero points [E, panels, groups, 16]. Both edges are padded.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernmill.errors import UnsupportedError
from kernmill.runtime.dtypes import TensorType, WeightType

PLAIN = "plain"
PANEL = 16


@dataclass(frozen=True)
class Tiling:
    """The order of one block's codes.

    The row and the column within the block are split into digits of sizes `n` and `k`. `order`
    lists all those digits, by index, from the slowest in memory to the fastest.
    """

    n: tuple[int, ...]
    k: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def depth(self) -> int:
        return math.prod(self.k)

    def sources(self) -> Any:
        """For each position in memory, row * depth + column of the code that it holds."""
        return np.arange(PANEL * self.depth).reshape(self.n + self.k).transpose(self.order).ravel()


TILINGS = {
    # A row has a 32-bit lane. Its bytes, or their low or high halves, are consecutive columns,
    # which is what the dot products of VNNI, AMX and NEON take.
    ("panel16.v1", 4): Tiling(n=(16,), k=(4, 2, 4), order=(1, 0, 3, 2)),
    ("panel16.v1", 8): Tiling(n=(16,), k=(8, 4), order=(1, 0, 2)),
    # Each lane of a warp reads 16 bytes that are its part of mma.sync's A operands.
    ("mma16.v1", 4): Tiling(n=(2, 8), k=(2, 4, 4, 2), order=(1, 3, 2, 0, 5, 4)),
    # Cores of 8 rows by 16 bytes, which wgmma reads from shared memory as they are.
    ("mma16.v1", 8): Tiling(n=(2, 8), k=(4, 16), order=(0, 2, 1, 3)),
}


def tiling(weight: WeightType, layout: str) -> Tiling:
    if (layout, weight.bits) not in TILINGS:
        raise UnsupportedError(f"this release does not know the weight layout {layout!r}")
    return TILINGS[layout, weight.bits]


def buffer_types(weight: WeightType, layout: str) -> dict[str, TensorType]:
    experts, (n, k) = math.prod(weight.shape[:-2]), weight.shape[-2:]
    codes: tuple[int, ...] = (experts, n, -(-k * weight.bits // 8))
    groups: tuple[int, ...] = (experts, n, weight.groups)
    if layout != PLAIN:
        panels, depth = -(-n // PANEL), tiling(weight, layout).depth
        codes = (experts, panels, -(-k // depth), PANEL * depth * weight.bits // 8)
        groups = (experts, panels, weight.groups, PANEL)
    zeros = {} if weight.symmetric else {"zeros": TensorType("u8", groups)}
    return {"codes": TensorType("u8", codes), "scales": TensorType("bf16", groups), **zeros}


def encode(weight: WeightType, layout: str, codes: Any, *per_group: Any) -> list[Any]:
    """Lay out some rows: codes [rows, K], one a byte, and arrays [rows, groups]."""
    if layout == PLAIN:
        return [_join(codes, weight.bits), *per_group]
    block = tiling(weight, layout)
    codes = _pad(codes, PANEL, block.depth)
    blocks = codes.reshape(-1, PANEL, codes.shape[1] // block.depth, block.depth).swapaxes(1, 2)
    ordered = blocks.reshape(*blocks.shape[:2], -1).take(block.sources(), axis=-1)
    tiled = (_pad(a, PANEL, 1).reshape(-1, PANEL, weight.groups).swapaxes(1, 2) for a in per_group)
    return [_join(ordered, weight.bits), *tiled]


def decode(weight: WeightType, layout: str, codes: Any, *per_group: Any) -> list[Any]:
    """The inverse of `encode`, but for the rows that pad the last panel."""
    codes, k = _split(codes, weight.bits), weight.shape[-1]
    if layout == PLAIN:
        return [codes[:, :k], *per_group]
    block = tiling(weight, layout)
    blocks = codes.take(np.argsort(block.sources()), axis=-1)
    rows = blocks.reshape(*blocks.shape[:2], PANEL, block.depth).swapaxes(1, 2)
    untiled = (a.swapaxes(1, 2).reshape(-1, weight.groups) for a in per_group)
    return [rows.reshape(len(codes) * PANEL, -1)[:, :k], *untiled]


def rows_of(buffer: Any, layout: str, expert: int, rows: slice) -> Any:
    """The part of a buffer that holds some rows, the first of which starts a panel."""
    unit = 1 if layout == PLAIN else PANEL
    return buffer[expert, rows.start // unit : -(-rows.stop // unit)]


def _pad(array: Any, rows: int, columns: int) -> Any:
    padding = ((0, -array.shape[0] % rows), (0, -array.shape[1] % columns))
    return np.pad(array, padding) if any(after for _, after in padding) else array


def _join(codes: Any, bits: int) -> Any:
    if bits == 8:
        return codes
    if codes.shape[-1] % 2:
        codes = _pad(codes, 1, 2)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _split(data: Any, bits: int) -> Any:
    if bits == 8:
        return data
    return np.stack((data & 15, data >> 4), axis=-1).reshape(*data.shape[:-1], -1)
