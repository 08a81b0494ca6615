"""Grouped GEMMs, with a stack of weights, alone and as the experts' layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.problem import Backend, Groups, Problem, Stack
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.moe.combine import combine
from kernmill.templates.operands import View, temporary
from kernmill.templates.rows import gated_activation
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least


class Sort(NamedTuple):
    """See sort.cc.j2."""

    launch: Launch
    experts: View
    groups: Groups  # For a first GEMM.


def _tiles(rows: Size, block_m: Size, experts: int) -> View:
    return temporary("i32", least(rows, div(rows, block_m) + experts), 3)


def _sort(backend: Backend, call: Call, target: Target, ids: str, *weights: str) -> Sort:
    (tokens, k), stack = call[ids].shape, Stack(tuple(call[name] for name in weights))
    count, weight = stack.experts, weights[0]
    rows = tokens * k  # One for each choice of an expert by a token.
    block_m = backend.block_m(rows, stack)
    experts, order = temporary("i32", rows), temporary("i32", rows)
    tiles = _tiles(rows, block_m, count)
    shares = 1 if target.device == "cpu" else 1 + 15 * at_most(2048, rows)  # A power of two.
    launch = Launch(
        "moe/sort.cc.j2",
        units=least(rows, shares),
        args={
            "ids": call[ids],
            "expert_map": call["expert_map"],
            "experts": experts,
            "order": order,
            "tiles": tiles,
            "block_m": block_m,
            "shares": shares,
        },
        writes=("experts", "order", "tiles"),
        constants={"experts": count, "k": k},
        faults={
            "BAD_ID": bad_index(call.op, ids, "-1 or the id of an expert"),
            "BAD_MAP": bad_index(call.op, "expert_map", f"-1 or an index of {weight}"),
        },
        team=1024,
        scratch=4 * (count + 2),
    )
    return Sort(launch, experts, Groups(stack, order, tiles, k, first=True))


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
    yield sort.launch
    yield Launch(
        "moe/clear.cc.j2",
        units=call["out"].rows,
        args={"experts": sort.experts, "out": call["out"]},
        writes=("out",),
        constants={"n": n},
        work=4,
    )
    yield from backend.launches(_problem(call, sort.groups._replace(alone=True)), target)


def _fused_experts(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x, (tokens, k), (_, hidden, inner) = call["x"], call["topk_ids"].shape, call["w2"].shape
    sort = _sort(backend, call, target, "topk_ids", "w13", "w2")
    between = "f32" if target.device == "cpu" else x.dtype  # Tensor cores take 16-bit operands.
    gate_up, down = (temporary(between, tokens * k, n) for n in (2 * inner, hidden))
    on_matrices = x.dtype in target.matrix_products and not call["act_quant"]  # So do a CPU's.
    activated = temporary(x.dtype if on_matrices else between, tokens * k, inner)
    mode, groups = call["act_quant"], sort.groups
    first = Problem(x, call["w13"], call["w13_bias"], gate_up, mode, groups)
    second = Problem(
        activated, call["w2"], call["w2_bias"], down, mode, groups._replace(first=False)
    )
    yield sort.launch
    gated = replace(first, out=activated, gating=epilogue.gating(call))
    if any(backend.gating_unmet(gated, target)):
        yield from backend.launches(first, target)
        yield gated_activation(
            gate_up, activated, call["activation"], groups.order, gate=call["gate"]
        )
    else:
        yield from backend.launches(gated, target)
    yield from backend.launches(second, target)
    by_token = View(down.storage, (tokens, k, hidden), (k * hidden, hidden, 1))
    yield combine(by_token, call["out"], target, call["topk_weights"], sort.experts)


KERNELS = (
    *gemm.kernels("batched_linear", _batched_linear),
    *gemm.kernels("grouped_linear", _grouped_linear),
    *gemm.kernels("fused_experts", _fused_experts),
)
