"""NVFP4 as the engines keep it, for the definitions that read or write it."""

import torch
from torch import Tensor

from kernmill.runtime.weights.formats import E2M1


def fp4_values(pairs: Tensor) -> Tensor:
    """Rows of bytes as e2m1 numbers, the low half of each byte first."""
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(1).long()
    return torch.tensor(E2M1.table)[codes]


def unswizzled(tiles: Tensor) -> Tensor:
    """Scales [..., tiles of 128 rows, their elements] as [..., rows, groups]."""
    return tiles.unflatten(-1, (-1, 32, 4, 4)).transpose(-4, -2).flatten(-2).flatten(-4, -2)
