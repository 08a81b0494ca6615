"""What all GEMMs share: the problem, and what a backend offers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, View
from kernmill.templates.symbolic import Size, ceil_div, round_up


class Groups(NamedTuple):
    """Rows sorted by expert: see moe/sort.cc.j2."""

    order: View
    tiles: View
    choices: int  # Of an expert, by each token.
    first: bool  # Tokens to sorted rows. Otherwise from sorted rows to a row for each choice.
    alone: bool = False  # A first GEMM with no second: it writes a row for each choice, too.
    gathered: bool = False  # The first GEMM's x is in sorted rows already.

    @property
    def fanout(self) -> int:
        """Sorted row i is made from row order[i] // fanout of x, or with 0, from row i."""
        return self.choices if self.first and not self.gathered else 0


def _as(dtype: str, view: View) -> View:
    """A weight's buffer of bytes may hold fp8."""
    return (
        view if view.dtype == dtype else replace(view, storage=replace(view.storage, dtype=dtype))
    )


@dataclass(frozen=True)
class Problem:
    x: View
    weight: View | Packed
    bias: View | None
    out: View
    act_quant: str | None
    groups: Groups | None = None
    # Given for x's rows: the scales [rows, groups] and zero points [rows] to quantize them with, or
    # if x has a byte for a number, that they were quantized with.
    x_scale: View | None = None
    x_zero: View | None = None

    @property
    def n(self) -> int:
        return self.weight.shape[-2]

    @property
    def k(self) -> int:
        return self.weight.shape[-1]

    @property
    def bits(self) -> int:
        weight = self.weight
        return weight.type.bits if isinstance(weight, Packed) else 8 * DTYPES[weight.dtype].size

    @property
    def act_group(self) -> int:
        """The columns of x that share a scale."""
        if not isinstance(weight := self.weight, Packed):
            return self.k
        alike = self.x_scale is not None and self.x_scale.shape[1] == weight.type.groups
        return weight.type.group_size if alike else weight.type.act_group

    @property
    def quantized_dtype(self) -> str:
        return "fp8" if self.act_quant == "fp8" else "i8"

    @property
    def is_corrected(self) -> bool:
        """Whether the accumulators must pass through epilogue/scales.h.j2."""
        has_row_scales = isinstance(self.weight, Packed) and "row_scales" in self.weight.parts
        return has_row_scales or self.x_zero is not None

    def __str__(self) -> str:
        """As the problems of tuning files name it."""
        mode = f" act_quant={self.act_quant}" if self.act_quant else ""
        return f"{self.x.dtype} by {self.weight.type}{mode}"

    def tiles(self, block_m: int) -> Size:
        return self.groups.tiles.shape[0] if self.groups else ceil_div(self.out.rows, block_m)

    def k_chunk(self, depth: int, longest: int) -> int:
        """The most columns, up to `longest`, that never cross a group or the padded row's end."""
        weight, group = self.weight, longest
        if isinstance(weight, Packed) and weight.type.groups > 1:
            group = weight.type.group_size
        return math.gcd(round_up(self.k, depth), group, longest)

    def args(self) -> dict[str, Any]:
        """For a kernel's `Args`, but for the activations."""
        weight, groups = self.weight, self.groups
        found: dict[str, Any] = {"weight": weight}
        if isinstance(weight, Packed):
            found = {n: _as(part.dtype, weight.parts[n]) for n, part in weight.type.parts.items()}
        found |= self.quantizer_args() if self.x_zero else {"row_sums": None}
        if groups:
            found |= {"order": groups.order, "tiles": groups.tiles}
        return {**found, "bias": self.bias, "out": self.out, "m": self.out.rows}

    def quantizer_args(self) -> dict[str, Any]:
        """For the `Args` of a kernel that includes prologue/quantizer.h.j2."""
        return {"x_scale": self.x_scale, "x_zero": self.x_zero}

    def constants(self, k_chunk: int) -> dict[str, Any]:
        weight = self.weight.type if isinstance(self.weight, Packed) else None
        return {
            "n": self.n,
            "k": self.k,
            "weight_type": weight,
            "format": weight and weight.element.dtype,
            "bits": weight.bits if weight else 0,
            "group": weight.group_size if weight else self.k,
            "low_bits": weight.low_bits if weight else 0,
            "zero": weight.zero if weight else 0,
            "zero_bias": weight.zero_bias if weight else 0,
            "sparse": bool(weight and weight.sparse),
            "act_group": self.act_group,
            "power_of_two": bool(weight and weight.inputs == "power_of_two"),
            "k_chunk": k_chunk,
            "act_quant": self.act_quant,
            "fanout": self.groups.fanout if self.groups else 0,
            "scatters": bool(self.groups and (self.groups.alone or not self.groups.first)),
        }


class Backend(NamedTuple):
    """One family of kernels that can solve a `Problem`."""

    launches: Callable[[Problem, Target], Iterable[Launch]]
    block_m: Callable[[Size, int], Size]  # For a grouped GEMM of so many rows and experts.
    unmet: Callable[[Problem, Target], Iterable[str]]
    # Whether it arranges x itself: see prologue/.
    arranges: Callable[[Problem, Target], bool] = lambda problem, target: False
