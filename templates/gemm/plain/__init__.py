"""Launches the portable kernel, which takes any dtype and group size on any target."""

from collections.abc import Iterator
from typing import Any

from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.tiling import Tiling
from kernmill.targets import Target
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch, team_for
from kernmill.templates.operands import Packed, dense_strides, temporary
from kernmill.templates.symbolic import ceil_div, round_up

_BLOCK_M = 4


def position(tiling: Tiling) -> str:
    """Where in its block the entry of `row` and `column` lies, in C++."""
    sizes = tiling.n + tiling.k
    digits = [f"row / {step}" for step in dense_strides(tiling.n)]
    digits += [f"column / {step}" for step in dense_strides(tiling.k)]
    places = zip(tiling.order, dense_strides([sizes[digit] for digit in tiling.order]), strict=True)
    return " + ".join(f"{digits[digit]} % {sizes[digit]} * {place}" for digit, place in places)


def _quantize(problem: Problem) -> tuple[Launch, dict[str, Any]]:
    """Quantize x, padded to whole groups. Also gives the new operands."""
    rows, groups = problem.x.rows, ceil_div(problem.k, problem.act_group)
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(problem.quantized_dtype, rows, round_up(groups * problem.act_group, 64) + 64)
    terms = temporary("f32", rows, groups, 2)
    launch = Launch(
        "gemm/plain/prepare.cc.j2",
        units=rows,
        args={"x": problem.x, "values": values, "terms": terms, **problem.quantizer_args()},
        writes=("values", "terms"),
        constants={"k": problem.k, "quantizer": problem.quantizer},
        work=problem.k,
        team=team_for(8 * groups),
    )
    return launch, {"x": values, "terms": terms}


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    constants = {"block_m": _BLOCK_M, "gemm": problem.config(), "quantizer": problem.quantizer}
    if isinstance(weight := problem.weight, Packed):
        constants["weight"] = weight.type
        parts = [part for part in weight.type.parts.values() if part.per != "row"]
        tilings = [layouts.tiling(weight.type, weight.layout, part.name) for part in parts]
        constants["parts"] = tuple(
            (part, tiling.depth, position(tiling))
            for part, tiling in zip(parts, tilings, strict=True)
        )
    activations: dict[str, Any] = {"x": problem.x}
    if problem.act_quant:
        preparation, activations = _quantize(problem)
        yield preparation
    yield Launch(
        "gemm/plain/gemm.cc.j2",
        units=problem.tiles(_BLOCK_M) * ceil_div(problem.n, 8),
        args=activations | problem.args(_BLOCK_M),
        writes=("out",),
        constants=constants,
        work=64 * problem.k,
    )


BACKEND = Backend(_launches, lambda rows, stack: _BLOCK_M, lambda problem, target: ())
