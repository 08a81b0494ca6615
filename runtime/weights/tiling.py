"""The order of a block of a weight's array."""

import ast
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

PANEL = 16


@dataclass(frozen=True)
class Tiling:
    """The row and the column within the block are split into digits of sizes `n` and `k`.

    `order` lists all those digits, by index, from the slowest in memory to the fastest. A column
    is one entry of the array, which may stand for several columns of the weight.
    """

    n: tuple[int, ...]
    k: tuple[int, ...]
    order: tuple[int, ...]

    def __str__(self) -> str:
        return repr((self.n, self.k, self.order))

    @staticmethod
    def parse(text: str) -> "Tiling":
        return Tiling(*ast.literal_eval(text))

    @property
    def depth(self) -> int:
        return math.prod(self.k)

    def tile(self, matrix: Any) -> Any:
        """[rows, columns], in whole blocks, to [panels, blocks, entries]."""
        panels, blocks = len(matrix) // PANEL, matrix.shape[1] // self.depth
        split = matrix.reshape(panels, PANEL, blocks, self.depth).swapaxes(1, 2)
        return split.reshape(panels, blocks, PANEL * self.depth).take(self._sources(), axis=-1)

    def untile(self, tiled: Any) -> Any:
        blocks = tiled.take(np.argsort(self._sources()), axis=-1)
        rows = blocks.reshape(*blocks.shape[:2], PANEL, self.depth).swapaxes(1, 2)
        return rows.reshape(len(tiled) * PANEL, -1)

    def _sources(self) -> Any:
        """For each position in memory, row * depth + column of the entry that it holds."""
        return np.arange(PANEL * self.depth).reshape(self.n + self.k).transpose(self.order).ravel()


def side_by_side(bits: int) -> Tiling:
    """One entry of each row, or of narrow entries, a byte of each."""
    return Tiling(n=(PANEL,), k=(max(8 // bits, 1),), order=(0, 1))
