"""What happens to activations before any backend sees them."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.gemm.config import ArrangeConfig
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch, team_for
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, least

_BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
_SHARES = 16  # Units that share out the rows of an expert's tile.

_Step = Generator[Launch, None, Problem]


def is_quantized(x: View) -> bool:
    return DTYPES[x.dtype].size == 1


def arranged(backend: Backend) -> Backend:
    """A backend that also takes permuted weights, block floats and a weight's own scheme."""

    def launches(problem: Problem, target: Target) -> Iterator[Launch]:
        is_ready = problem.x_scale or backend.arranges(problem, target)
        if isinstance(weight := problem.weight, Packed) and not is_ready:
            if _needs_arranging(problem, weight):
                problem = yield from _arrange(problem, weight, target)
            if problem.act_quant and weight.type.ungrouped_inputs and not problem.x_scale:
                if weight.type.static_inputs:
                    problem = _with_static_scales(problem, weight)
                else:
                    problem = yield from _find_scales(problem, weight)
        yield from backend.launches(problem, target)

    return backend._replace(launches=launches)


def _needs_arranging(problem: Problem, weight: Packed) -> bool:
    by_expert = problem.groups and problem.act_quant and weight.type.static_inputs
    return bool(weight.type.permuted or problem.act_quant in _BLOCKS or by_expert)


def as_floats(dtype: str, rows: Size, k: int, target: Target) -> View:
    """Room for activations. No CPU multiplies a quantized weight by 16-bit numbers."""
    return temporary("f32" if target.device == "cpu" else dtype, rows, k)


def _arrange(problem: Problem, weight: Packed, target: Target) -> _Step:
    mode, groups, rows = problem.act_quant, problem.groups, problem.out.rows
    scale = zero = None
    problem = replace(problem, weight=replace(weight, type=weight.type.as_stored))
    if mode in ("nvfp4", "mxfp4") and target.device == "cpu":
        # Twice an e2m1 number is an integer, and a CPU multiplies those faster.
        mode, scale = "int8", temporary("f32", rows, weight.type.groups)
    elif mode in _BLOCKS:
        mode = None
    elif mode and weight.type.static_inputs:
        scale = temporary("f32", rows, 1)
        zero = temporary("i32", rows) if "input_zero" in weight.type.extras else None
    values = as_floats(problem.x.dtype, rows, problem.k, target)
    yield arranging(problem, {"values": values, "x_scale": scale, "x_zero": zero})
    groups = groups and groups._replace(gathered=True)
    return replace(problem, x=values, act_quant=mode, groups=groups, x_scale=scale, x_zero=zero)


def arranging(problem: Problem, written: Mapping[str, View | None]) -> Launch:
    """Permute x, round it to block floats, and give each row its expert's static scale."""
    weight, mode, groups = problem.weight, problem.act_quant, problem.groups
    assert isinstance(weight, Packed)
    extras = {n: weight.parts[n] for n in weight.type.extras if mode or n == "permutation"}
    sort = {"order": groups.order, "tiles": groups.tiles} if groups else {}
    config = ArrangeConfig(
        problem.k,
        permutes="permutation" in extras,
        rounds=mode if mode in _BLOCKS else None,
        block=_BLOCKS.get(mode or "", 8),
        as_codes="block_scales" in written,
        static_scale="input_scale" in extras,
        copied=tuple(name for name in ("scale", "zero") if written.get(f"x_{name}")),
        shares=_SHARES if groups else 0,
        fanout=problem.fanout,
    )
    return Launch(
        "gemm/prologue/arrange.cc.j2",
        units=problem.tiles(1) * (_SHARES if groups else 1),
        args={"x": problem.x, **extras, **sort, **written},
        writes=tuple(written),
        constants={"config": config},
        work=4 * problem.k,
        team=team_for(problem.k),
    )


def _with_static_scales(problem: Problem, weight: Packed) -> Problem:
    rows, zero = problem.x.rows, weight.parts.get("input_zero")
    scale = weight.parts["input_scale"].insert_axes(0, [rows])
    return replace(problem, x_scale=scale, x_zero=zero and zero.broadcast_to([rows]))


def _find_scales(problem: Problem, weight: Packed) -> _Step:
    """The scale and zero point of each row, or one for all."""
    rows, groups, kind = problem.x.rows, problem.groups, weight.type
    per_tensor = "tensor" in (kind.inputs or "")
    count = 1 if per_tensor else rows
    scale = temporary("f32", count, 1)
    zero = temporary("i32", count) if kind.asymmetric_inputs else None
    found = {"x_scale": scale, "x_zero": zero}
    constants = {"k": problem.k, "act_quant": problem.act_quant}
    order = groups.order if groups and not groups.fanout else None  # It marks the unused rows.
    ranges = temporary("f32", rows, 2) if per_tensor else None
    yield Launch(
        "gemm/prologue/range.cc.j2",
        units=rows,
        args={"x": problem.x, "order": order} | ({"ranges": ranges} if ranges else found),
        writes=("ranges", *found),
        constants=constants,
        work=problem.k,
        team=team_for(problem.k),
    )
    if ranges:
        args = {"ranges": ranges, **found}
        yield Launch(
            "gemm/prologue/range.cc.j2", least(rows, 1), args, (*found,), constants, team=256
        )
        scale = scale.broadcast_to([rows, 1])
        zero = zero and zero.broadcast_to([rows])
    return replace(problem, x_scale=scale, x_zero=zero)
