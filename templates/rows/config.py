"""The typed configs that the fused row kernel reads. Each docstring names the template variable."""

from dataclasses import dataclass
from typing import Literal

from kernmill.targets import Target

MOST_HELD = 32768  # The longest segment that a GPU block holds without a temporary.


@dataclass(frozen=True)
class Stages:
    """`stages`: what happens to a row before its sink."""

    activation: str | None = None
    gate: str | None = None  # Where the gates are, if the activation is gated.
    norm: str | None = None  # "rms" or "layer"
    unit_offset: bool = False
    stepwise: bool = False
    round_sum: bool = False  # The norm sees the sum as the residual stores it.


@dataclass(frozen=True)
class Quantizer:
    """`quantizer`: the sink that stores codes. Without one, floats are stored."""

    scales: Literal["static", "dynamic"]  # Given, or fitted to each group.
    codes: str
    group: int  # The columns that share a scale.
    truncate: bool = False
    power_of_two: bool = False
    marks_nan: bool = False  # In the scale, for codes that cannot hold it.
    swizzled: bool = False  # The scales go in the tiles that NVFP4's matrix instructions read.


@dataclass(frozen=True)
class Tile:
    """`tile`: how rows are cut up among threads."""

    width: int
    segment: int
    threads_per_row: int

    def in_registers(self, target: Target) -> bool:
        return self.segment <= (128 if target.is_cpu else MOST_HELD)
