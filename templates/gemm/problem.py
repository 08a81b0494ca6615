"""What all GEMMs share: the problem, and what a backend offers."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.config import NO_HOOK, Gating, GemmConfig, Hook, QuantizerConfig
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, View
from kernmill.templates.symbolic import Size, ceil_div, round_up


class Stack(NamedTuple):
    """What the height of a sort's tiles is chosen for."""

    weights: tuple[View | Packed, ...]  # Of all the GEMMs that take those tiles.
    routed: bool = True  # Otherwise every matrix has as many rows.

    @property
    def experts(self) -> int:
        return self.weights[0].shape[0]


class Groups(NamedTuple):
    """Rows sorted by expert: see moe/sort.cc.j2."""

    stack: Stack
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
    shares: View | None = None  # The router's weights, if they scale what an expert is given.
    fused: Hook = NO_HOOK  # What the epilogue does after the bias.
    gating: Gating | None = None  # With it, `out` has half of the weight's N.

    @property
    def n(self) -> int:
        return self.weight.shape[-2]

    @property
    def k(self) -> int:
        return self.weight.shape[-1]

    @property
    def halves(self) -> int:
        """2 if a tile takes its gates from one half of the weight, and the rest from the other."""
        return 2 if self.gating and self.gating.stages.gate != "even" else 1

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
    def arrays(self) -> dict[str, View]:
        """The weight's, by name."""
        if not isinstance(weight := self.weight, Packed):
            return {"weight": weight}
        return {
            name: _as(part.dtype, weight.parts[name]) for name, part in weight.type.parts.items()
        }

    @property
    def hook(self) -> Hook:
        """The epilogue of every backend. One that leaves scales to the end puts those before it."""
        hook, arrays = Hook(), self.arrays
        if "row_scales" in arrays:
            hook += epilogue.global_scale(arrays["row_scales"])
        if self.x_scale and self.x_zero:
            hook += epilogue.activation_zero_point(self.x_zero, self.x_scale, arrays["row_sums"])
        if self.shares:
            hook += epilogue.router_weight(self.shares)
        if self.bias:
            hook += epilogue.bias(self.bias)
        return hook + self.fused

    @property
    def quantizer(self) -> QuantizerConfig | None:
        if not self.act_quant:
            return None
        power_of_two = isinstance(self.weight, Packed) and self.weight.type.inputs == "power_of_two"
        given = self.x_scale is not None, self.x_zero is not None
        return QuantizerConfig(self.act_quant, self.act_group, power_of_two, *given)

    @property
    def fanout(self) -> int:
        return self.groups.fanout if self.groups else 0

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

    def config(self, gathered: bool = False, scales: Hook = NO_HOOK) -> GemmConfig:
        groups = self.groups
        return GemmConfig(
            self.n,
            self.k,
            packed=isinstance(self.weight, Packed),
            hook=scales + self.hook,
            gating=self.gating,
            halves=self.halves,
            grouped=groups is not None,
            fanout=self.fanout,
            gathered=gathered,
            scatters=groups is not None and (groups.alone or not groups.first),
        )

    def args(self, height: Size) -> dict[str, Any]:
        """For a kernel's `Args`, but for x. Unless they are sorted, a tile has `height` rows."""
        weight = {name: view for name, view in self.arrays.items() if not name.startswith("row_")}
        rows: dict[str, Any] = {"m": self.out.rows, "height": height}
        if self.groups:
            rows = {"order": self.groups.order, "tiles": self.groups.tiles}
        gating = self.gating.args if self.gating else {}
        return {**weight, **rows, **self.hook.args, **gating, "out": self.out}

    def quantizer_args(self) -> dict[str, Any]:
        """For the `Args` of a kernel that includes prologue/quantizer.h.j2."""
        return {"x_scale": self.x_scale, "x_zero": self.x_zero}


class Backend(NamedTuple):
    """One family of kernels that can solve a `Problem`."""

    launches: Callable[[Problem, Target], Iterable[Launch]]
    block_m: Callable[[Size, Stack], Size]  # For a grouped GEMM of so many rows.
    unmet: Callable[[Problem, Target], Iterable[str]]
    # Whether it arranges x itself: see prologue/.
    arranges: Callable[[Problem, Target], bool] = lambda problem, target: False
    has_gating: bool = False

    def gating_unmet(self, problem: Problem, target: Target) -> Iterator[str]:
        if problem.gating and not self.has_gating:
            yield "has no gating in its epilogue"
        elif problem.gating and problem.n % 32:
            yield f"needs a multiple of 16 gates, not {problem.n // 2}"
