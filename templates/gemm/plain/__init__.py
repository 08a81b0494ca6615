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


def _quantize(problem: Problem, k_chunk: int) -> tuple[Launch, dict[str, Any]]:
    """Quantize x, padded to whole K chunks. Also gives the new operands."""
    rows, padded = problem.x.rows, round_up(problem.k, k_chunk)
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(problem.quantized_dtype, rows, round_up(padded, 64) + 64)
    terms = temporary("f32", rows, padded // k_chunk, 2)
    constants = {"padded": padded}
    launch = Launch(
        "gemm/plain/prepare.cc.j2",
        units=rows,
        args={"x": problem.x, "values": values, "terms": terms, **problem.quantizer_args()},
        writes=("values", "terms"),
        constants=problem.constants(k_chunk) | constants,
        work=problem.k,
        team=team_for(8 * padded // k_chunk),
        scratch=round_up(4 * padded // k_chunk, 16),  # Loads may widen.
    )
    return launch, {"x": values, "terms": terms}


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    weight = problem.weight
    k_chunk = problem.act_group
    constants = {**problem.constants(k_chunk), "block_m": _BLOCK_M, "gemm": problem.config()}
    if isinstance(weight, Packed):
        parts = [p for p in weight.type.parts.values() if not p.name.startswith("row_")]
        tilings = [layouts.tiling(weight.type, weight.layout, part.name) for part in parts]
        constants["parts"] = tuple(
            (part, tiling.depth, position(tiling))
            for part, tiling in zip(parts, tilings, strict=True)
        )
    activations: dict[str, Any] = {"x": problem.x}
    if problem.act_quant:
        preparation, activations = _quantize(problem, k_chunk)
        yield preparation
    yield Launch(
        "gemm/plain/gemm.cc.j2",
        units=problem.tiles(_BLOCK_M) * ceil_div(problem.n, 8),
        args=activations | problem.args(_BLOCK_M),
        writes=("out",),
        constants=constants,
        work=64 * problem.k,
    )


BACKEND = Backend(_launches, lambda rows, experts: _BLOCK_M, lambda problem, target: ())
