"""The weight formats, each declared once. Quantizing, layouts and all decoders follow from these.

A value is element(code) * scale * super_scale * row_scale - min * super_min.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

SUPER_GROUP = 256
_FLOATS = {
    "fp4": ml_dtypes.float4_e2m1fn,
    "fp8": ml_dtypes.float8_e4m3fn,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}


@dataclass(frozen=True)
class Element:
    """What a code stands for. With neither a dtype nor a table, it is itself less a zero point."""

    bits: int
    dtype: str | None = None  # The float whose bits it is.
    table: tuple[float, ...] = ()  # For 4 bits: the value of each code.

    def __post_init__(self) -> None:
        assert not self.table or (self.bits, len(self.table)) == (4, 16)

    @property
    def is_integer(self) -> bool:
        return not self.dtype and not self.table

    @property
    def numpy(self) -> Any:
        return _FLOATS[self.dtype or ""]

    @property
    def largest(self) -> float:
        return max(map(abs, self.table)) if self.table else float(ml_dtypes.finfo(self.numpy).max)

    @cached_property
    def unit(self) -> float | None:
        """A power of two of which the table's values are multiples that int8 holds, if any is."""
        units = (2.0**-shift for shift in range(8) if self.table)
        fitting = (u for u in units if all(v / u in range(-128, 128) for v in self.table))
        return next(fitting, None)


@dataclass(frozen=True)
class Format:
    element: Element
    # The columns that share a scale, and its dtype. None leaves both to the weight, as it does
    # whether integers have zero points.
    group: int | None = None
    scale: str | None = None
    power_of_two: bool = False  # Each scale is one, as in the OCP's microscaling formats.
    row_scales: bool = False  # A row has a second scale, in f32.
    super_scales: bool = False  # Scales are integers. SUPER_GROUP columns have a second, in f16.
    mins: bool = False  # A group has a minimum, which is stored as such a scale is.
    block_inputs: tuple[str, ...] = ()  # The formats to which `act_quant` can round activations.

    @property
    def act_quants(self) -> tuple[str, ...]:
        """The values of `act_quant` that suit it."""
        if self.element.is_integer or self.element.unit:
            return "int8", *self.block_inputs
        return *["fp8"] * (self.element.dtype == "fp8"), *self.block_inputs


E2M1 = Element(4, "fp4", (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6))
E4M3 = Element(8, "fp8")
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (  # Quantiles of a normal distribution: Dettmers et al., "QLoRA" (2023).
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

# Stored weights and artifacts hold these names, so what one means never changes.
FORMATS = {
    **{f"int{bits}": Format(Element(bits)) for bits in (2, 3, 4, 5, 6, 8)},
    "fp8": Format(E4M3),
    "nvfp4": Format(E2M1, 16, "fp8", row_scales=True, block_inputs=("nvfp4",)),
    "mxfp4": Format(E2M1, 32, "bf16", power_of_two=True, block_inputs=("mxfp4", "mxfp8")),
    "mxfp8": Format(E4M3, 32, "bf16", power_of_two=True, block_inputs=("mxfp8",)),
    "q3_k": Format(Element(3), 16, "i8", super_scales=True),
    "q4_k": Format(Element(4), 32, "u8", super_scales=True, mins=True),
    "q5_k": Format(Element(5), 32, "u8", super_scales=True, mins=True),
    "q6_k": Format(Element(6), 16, "i8", super_scales=True),
    "iq4_nl": Format(Element(4, table=_IQ4_NL), 32, "f16"),
    "nf4": Format(Element(4, table=_NF4), 64, "f32"),
    "f16": Format(Element(16, "f16")),
    "bf16": Format(Element(16, "bf16")),
}
