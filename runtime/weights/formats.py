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
    mins: bool = False  # A group has a minimum, which is stored as its scale is.
    paired: bool = False  # Integer scales and minima have 4 bits, so two share a byte.
    block_inputs: tuple[str, ...] = ()  # The formats to which `act_quant` can round activations.

    @property
    def has_plain_scales(self) -> bool:
        """Whether a group's one number is all that its elements need."""
        return not (self.super_scales or self.mins)

    @property
    def act_quants(self) -> tuple[str, ...]:
        """The values of `act_quant` that suit it."""
        if self.element.is_integer or self.element.unit:
            is_narrow = not self.group and self.element.bits < 8  # As in W4A8 checkpoints.
            return "int8", *["fp8"] * is_narrow, *self.block_inputs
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
_BNB_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)


def _mirrored(*sizes: float) -> Element:
    """A table of up to eight magnitudes, whose codes have a sign bit."""
    half = [float(size) for size in np.resize(np.array(sizes, np.float32), 8)]
    return Element(4, table=(*half, *(-size for size in half)))


# Stored weights and artifacts hold these names, so what one means never changes.
FORMATS = {
    **{f"int{bits}": Format(Element(bits)) for bits in (2, 3, 4, 5, 6, 8)},
    "fp8": Format(E4M3),
    "nvfp4": Format(E2M1, 16, "fp8", row_scales=True, block_inputs=("nvfp4",)),
    "mxfp4": Format(E2M1, 32, "bf16", power_of_two=True, block_inputs=("mxfp4", "mxfp8")),
    "mxfp8": Format(E4M3, 32, "bf16", power_of_two=True, block_inputs=("mxfp8",)),
    "q4_1": Format(Element(4), 32, "f16", mins=True),
    "q5_1": Format(Element(5), 32, "f16", mins=True),
    "q2_k": Format(Element(2), 16, "u8", super_scales=True, mins=True, paired=True),
    "q3_k": Format(Element(3), 16, "i8", super_scales=True),
    "q4_k": Format(Element(4), 32, "u8", super_scales=True, mins=True),
    "q5_k": Format(Element(5), 32, "u8", super_scales=True, mins=True),
    "q6_k": Format(Element(6), 16, "i8", super_scales=True),
    "iq4_nl": Format(Element(4, table=_IQ4_NL), 32, "f16"),
    "iq4_xs": Format(Element(4, table=_IQ4_NL), 32, "i8", super_scales=True),
    # The coordinates of ggml's lattices, one code each. "iq2" has those of IQ1 too.
    "iq2": Format(_mirrored(1, 25 / 8, 43 / 8, 1 / 8, 7 / 8, 9 / 8), 16, "i8", super_scales=True),
    "iq3_xxs": Format(_mirrored(*range(1, 15, 2), 15.5), 32, "i8", super_scales=True),
    "iq3_s": Format(_mirrored(*range(1, 17, 2)), 32, "i8", super_scales=True),
    "nf4": Format(Element(4, table=_NF4), 64, "f32"),
    "bnb_fp4": Format(_mirrored(*_BNB_FP4), 64, "f32"),
    "f16": Format(Element(16, "f16")),
    "bf16": Format(Element(16, "bf16")),
}
