"""A quantized weight as a definition sees it.

Every step is a gather or a map that is used once. So all of them fuse into the product, and no
decoded value is ever stored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import ml_dtypes
import torch
from torch import Tensor

from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weights.decoding import dequantized
from kernmill.runtime.weights.formats import E4M3, Element


@dataclass(frozen=True)
class Decoded:
    type: WeightType
    parts: Mapping[str, Tensor]  # In the plain layout, with i8 for u8.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def __getitem__(self, experts: Tensor) -> Tensor:
        n = self.shape[-2]
        return self._values(experts[..., None, None] * n + torch.arange(n)[:, None])

    def float(self) -> Tensor:
        if len(self.shape) == 3:
            return self[torch.arange(self.shape[0])]
        return self._values(torch.arange(self.shape[0])[:, None])

    def _values(self, rows: Tensor) -> Tensor:
        weight, parts = self.type, self.type.parts

        def entries(name: str) -> Tensor:
            """The part's entry for each column."""
            part, stored = parts[name], self.parts[name].flatten(0, 1)
            if part.per == "row":
                return stored.flatten()[rows]
            entry = torch.arange(weight.shape[-1]) // part.step
            if part.dtype not in ("u8", "fp8"):
                return stored[rows, entry].float()
            bit = entry * part.bits
            fields = (stored[rows, bit // 8].int() >> (bit % 8).int()) & (1 << part.bits) - 1
            return _floats(fields, E4M3) if part.dtype == "fp8" else fields

        codes = entries("codes")
        if "high" in parts:
            codes = codes + entries("high") * (1 << weight.low_bits)
        elements = codes if weight.element.is_integer else _floats(codes, weight.element)
        return cast(Tensor, dequantized(weight, elements, entries, torch.where))


def _floats(codes: Tensor, element: Element) -> Tensor:
    """By a table, since arithmetic on the codes would use them more than once."""
    if not element.dtype:  # A trace can hold no tensor of constants.
        values = torch.zeros(len(element.table))
        for code, value in enumerate(element.table):
            values = values.where(torch.arange(len(values)) != code, value)
        return values[codes.long()]
    bits, fraction = element.bits, int(ml_dtypes.finfo(element.numpy).nmant)
    every, bias = torch.arange(1 << bits), (1 << bits - fraction - 2) - 1
    size = every % (1 << bits - 1)
    exponent = (size // (1 << fraction)).clamp(min=1)
    steps = (size - (exponent - 1) * (1 << fraction)) * torch.bitwise_left_shift(
        every * 0 + 1, exponent
    )
    values = steps.where(every == size, -steps).float() * 2.0 ** -(bias + fraction)
    return values.where(size != 127, math.nan)[codes.long()]
