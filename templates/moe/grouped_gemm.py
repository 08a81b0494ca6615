"""Grouped GEMMs, with a stack of weights, alone and as the experts' layer."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm.problem import Backend, Groups, Problem
from kernmill.templates.kernel import Call, Launch, bad_index
from kernmill.templates.moe.combine import combine
from kernmill.templates.operands import View, temporary
from kernmill.templates.rows import gated_activation
from kernmill.templates.symbolic import Size, ceil_div, div, least


class Sort(NamedTuple):
    """See sort.cc.j2."""

    launch: Launch
    experts: View
    order: View
    tiles: View


def _tiles(rows: Size, block_m: Size, experts: int) -> View:
    return temporary("i32", least(rows, div(rows, block_m) + experts), 3)


def _sort(backend: Backend, call: Call, ids: str, weight: str) -> Sort:
    (tokens, k), count = call[ids].shape, call[weight].shape[0]
    rows = tokens * k  # One for each choice of an expert by a token.
    block_m = backend.block_m(rows, count)
    experts, order = temporary("i32", rows), temporary("i32", rows)
    tiles = _tiles(rows, block_m, count)
    launch = Launch(
        "moe/sort.cc.j2",
        units=least(rows, 1),
        args={
            "ids": call[ids],
            "expert_map": call["expert_map"],
            "experts": experts,
            "order": order,
            "tiles": tiles,
            "block_m": block_m,
        },
        writes=("experts", "order", "tiles"),
        constants={"experts": count, "k": k},
        faults={
            "BAD_ID": bad_index(call.op, ids, "-1 or the id of an expert"),
            "BAD_MAP": bad_index(call.op, "expert_map", f"-1 or an index of {weight}"),
        },
        team=1024,
        scratch=4 * (2 * count + 1),
    )
    return Sort(launch, experts, order, tiles)


def _problem(call: Call, groups: Groups) -> Problem:
    return Problem(call["x"], call["weight"], call["bias"], call["out"], call["act_quant"], groups)


def _batched_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    batch, rows, _ = call["x"].shape
    block_m = backend.block_m(batch * rows, batch)
    order = temporary("i32", batch * rows)
    tiles = temporary("i32", batch * ceil_div(rows, block_m), 3)
    yield Launch(
        "moe/batches.cc.j2",
        units=tiles.shape[0],
        args={"order": order, "tiles": tiles, "rows": rows, "block_m": block_m},
        writes=("order", "tiles"),
        work=16,
    )
    yield from backend.launches(_problem(call, Groups(order, tiles, 1, first=True)), target)


def _grouped_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    sort, (_, choices, n) = _sort(backend, call, "ids", "weight"), call["out"].shape
    yield sort.launch
    yield Launch(
        "moe/clear.cc.j2",
        units=call["out"].rows,
        args={"experts": sort.experts, "out": call["out"]},
        writes=("out",),
        constants={"n": n},
        work=4,
    )
    groups = Groups(sort.order, sort.tiles, choices, first=True, alone=True)
    yield from backend.launches(_problem(call, groups), target)


def _fused_experts(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x, (tokens, k), (_, hidden, inner) = call["x"], call["topk_ids"].shape, call["w2"].shape
    sort = _sort(backend, call, "topk_ids", "w13")
    between = "f32" if target.device == "cpu" else x.dtype  # Tensor cores take 16-bit operands.
    gate_up, down = (temporary(between, tokens * k, n) for n in (2 * inner, hidden))
    on_matrices = x.dtype in target.matrix_products and not call["act_quant"]  # So do a CPU's.
    activated = temporary(x.dtype if on_matrices else between, tokens * k, inner)
    mode, groups = call["act_quant"], partial(Groups, sort.order, sort.tiles, k)
    first = Problem(x, call["w13"], call["w13_bias"], gate_up, mode, groups(first=True))
    second = Problem(activated, call["w2"], call["w2_bias"], down, mode, groups(first=False))
    yield sort.launch
    yield from backend.launches(first, target)
    yield gated_activation(gate_up, activated, call["activation"], sort.order, gate=call["gate"])
    yield from backend.launches(second, target)
    by_token = View(down.storage, (tokens, k, hidden), (k * hidden, hidden, 1))
    yield combine(by_token, call["out"], target, call["topk_weights"], sort.experts)


KERNELS = (
    *gemm.kernels("batched_linear", _batched_linear),
    *gemm.kernels("grouped_linear", _grouped_linear),
    *gemm.kernels("fused_experts", _fused_experts),
)
