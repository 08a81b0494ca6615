"""Grouped GEMMs, with a stack of weights, alone and as the experts' layer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.problem import Backend, Groups, Problem, Stack
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.moe import unsorted
from kernmill.templates.moe.combine import combine
from kernmill.templates.moe.unsorted import Routing
from kernmill.templates.operands import View, temporary
from kernmill.templates.rows import fused
from kernmill.templates.rows.config import Stages
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least

_FEW_ROWS = 1024  # To sort. A large team's prefix sums would take longer than its loads save.


class Sort(NamedTuple):
    """See sort.cc.j2."""

    launches: tuple[Launch, ...]
    routing: Routing
    experts: View
    groups: Groups  # For a first GEMM.


def _only(when: Size, launches: Iterable[Launch]) -> Iterator[Launch]:
    return (replace(launch, when=launch.when * when) for launch in launches)


def _tiles(rows: Size, block_m: Size, experts: int) -> View:
    return temporary("i32", least(rows, div(rows, block_m) + experts), 3)


def _sort(backend: Backend, call: Call, target: Target, ids: str, *weights: str) -> Sort:
    (tokens, k), stack = call[ids].shape, Stack(tuple(call[name] for name in weights))
    faults = {
        "BAD_ID": bad_index(call.op, ids, "-1 or the id of an expert"),
        "BAD_MAP": bad_index(call.op, "expert_map", f"-1 or an index of {weights[0]}"),
    }
    routing = Routing(call[ids], call["expert_map"], stack.experts, faults)
    rows = tokens * k  # One for each choice of an expert by a token.
    block_m = backend.block_m(rows, stack)
    experts, order = temporary("i32", rows), temporary("i32", rows)
    written = {"experts": experts, "order": order, "tiles": _tiles(rows, block_m, stack.experts)}

    def launch(team: int, shares: int, when: Size) -> Launch:
        return Launch(
            "moe/sort.cc.j2",
            units=least(rows, shares),
            args=routing.args | written | {"block_m": block_m},
            writes=tuple(written),
            constants={"experts": stack.experts, "k": k, "shares": shares},
            faults=faults,
            team=team,
            scratch=4 * (stack.experts + 2),
            when=when,
        )

    is_few = 1 if target.device == "cpu" else at_most(rows, _FEW_ROWS)
    launches = launch(256, 1, is_few), launch(1024, 16, 1 - is_few)
    return Sort(launches, routing, experts, Groups(stack, order, written["tiles"], k, first=True))


def _problem(call: Call, groups: Groups) -> Problem:
    return Problem(call["x"], call["weight"], call["bias"], call["out"], call["act_quant"], groups)


def _batched_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    batch, rows, _ = call["x"].shape
    stack = Stack((call["weight"],), routed=False)
    block_m = backend.block_m(batch * rows, stack)
    order = temporary("i32", batch * rows)
    tiles = temporary("i32", batch * ceil_div(rows, block_m), 3)
    yield Launch(
        "moe/batches.cc.j2",
        units=tiles.shape[0],
        args={"order": order, "tiles": tiles, "rows": rows, "block_m": block_m},
        writes=("order", "tiles"),
        work=16,
    )
    groups = Groups(stack, order, tiles, 1, first=True)
    yield from backend.launches(_problem(call, groups), target)


def _grouped_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    sort, n = _sort(backend, call, target, "ids", "weight"), call["out"].shape[-1]
    yield from sort.launches
    yield Launch(
        "moe/clear.cc.j2",
        units=call["out"].rows,
        args={"experts": sort.experts, "out": call["out"]},
        writes=("out",),
        constants={"n": n},
        work=4,
    )
    yield from backend.launches(_problem(call, sort.groups._replace(alone=True)), target)


def _with_activation(backend: Backend, call: Call, up: Problem, target: Target) -> Problem | None:
    """The first GEMM with the activation in its epilogue, if it can have it there."""
    if not call["gate"]:
        return replace(up, fused=epilogue.SQUARED_RELU) if call["activation"] == "relu2" else None
    gated = replace(up, gating=epilogue.gating(call))
    return None if any(backend.gating_unmet(gated, target)) else gated


def _fused_experts(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x, (tokens, k), (_, hidden, inner) = call["x"], call["topk_ids"].shape, call["w2"].shape
    sort, mode = _sort(backend, call, target, "topk_ids", "w13", "w2"), call["act_quant"]
    between = "f32" if target.device == "cpu" else x.dtype  # Tensor cores take 16-bit operands.
    on_matrices = x.dtype in target.matrix_products and not mode  # So do a CPU's.
    activated = temporary(x.dtype if on_matrices else between, tokens * k, inner)
    results = temporary(between, tokens * k, hidden)
    on_input = call["topk_weights"] if call["weights_on_input"] else None
    shares = None if on_input else call["topk_weights"]
    groups = sort.groups, sort.groups._replace(first=False)
    up = Problem(x, call["w13"], call["w13_bias"], activated, mode, groups[0], shares=on_input)
    down = Problem(activated, call["w2"], call["w2_bias"], results, mode, groups[1])

    if whole := _with_activation(backend, call, up, target):
        first = [*backend.launches(whole, target)]
    else:
        projected = temporary(between, tokens * k, up.n)
        args = {"x": projected, "out": activated, "experts": sort.groups.order}
        args |= {name: call[name] for name in ("alpha", "limit")}
        first = [*backend.launches(replace(up, out=projected), target)]
        first.append(fused.launch(Stages(call["activation"], call["gate"]), args))
    by_token = View(results.storage, (tokens, k, hidden), (k * hidden, hidden, 1))
    last = combine(by_token, call["out"], target, shares, sort.experts)

    is_unsorted = 0
    if whole and backend.has_gating:
        problems = whole, replace(down, out=call["out"])
        if (is_unsorted := unsorted.when(sort.routing, problems, target)) != 0:
            yield from _only(
                is_unsorted, unsorted.launches(sort.routing, *problems, shares, target)
            )
    yield from _only(
        1 - is_unsorted, [*sort.launches, *first, *backend.launches(down, target), last]
    )


KERNELS = (
    *gemm.kernels("batched_linear", _batched_linear),
    *gemm.kernels("grouped_linear", _grouped_linear),
    *gemm.kernels("fused_experts", _fused_experts),
)
