"""Random weights that the contenders' quantized formats can all hold."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Grid:
    """A [..., N, K] matrix of `(code - zero) * scale` that uses every code of its width.

    Scales are bf16 values: one per 128 columns at 4 bits, and one per row at 8 bits.
    """

    def __init__(self, bits: int, *shape: int) -> None:
        self.bits, self.shape, self.zero = bits, shape, 1 << bits - 1
        self.group = 128 if bits == 4 else shape[-1]
        random = torch.Generator().manual_seed(math.prod(shape))
        self.codes = torch.randint(1, 1 << bits, shape, dtype=torch.uint8, generator=random)
        # Symmetric quantizers take a block's scale from its extreme, so each block holds it.
        self.codes[..., ::32] = 0
        spread = 0.75 + 0.5 * torch.rand(*shape[:-1], shape[-1] // self.group, generator=random)
        self._scales = (2 * spread / (self.zero * math.sqrt(shape[-1]))).bfloat16().float()
        steps = self.codes.float().sub_(self.zero).unflatten(-1, (-1, self.group))
        self.dense = steps.mul_(self._scales[..., None]).flatten(-2)
        self._converted: dict[Hashable, Any] = {}

    @property
    def nbytes(self) -> int:
        """Of the codes and the 16-bit scales."""
        return self.codes.numel() * self.bits // 8 + 2 * self._scales.numel()

    def scales(self, group: int) -> Tensor:
        return self._scales.repeat_interleave(self.group // group, -1)

    @cached_property
    def packed(self) -> Tensor:
        """The codes as bytes along K. At 4 bits, the even column is the low half."""
        return self.codes if self.bits == 8 else self.codes[..., ::2] | (self.codes[..., 1::2] << 4)

    def signed(self, bits: int = 8) -> tuple[Tensor, Tensor]:
        """An 8-bit grid as int8 codes and a scale per row, rounded to `bits` bits."""

        def convert() -> tuple[Tensor, Tensor]:
            limit = 1 << bits - 1
            scale = self._scales * (self.zero / limit)
            codes = (self.dense / scale).round_().clamp_(-limit, limit - 1)
            return codes.to(torch.int8), scale.flatten()

        return self.converted(("signed", bits), convert)

    def converted(self, key: Hashable, convert: Callable[[], T]) -> T:
        """Keep a slow conversion for as long as the matrix lives."""
        if key not in self._converted:
            self._converted[key] = convert()
        return self._converted[key]


@lru_cache(maxsize=2)
def shared_grid(bits: int, *shape: int) -> Grid:
    """Neighbouring rows of the table share a matrix, and so its conversions."""
    return Grid(bits, *shape)
