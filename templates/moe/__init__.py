"""Routing, and the experts' layer: sort, two grouped products, and the weighted sum."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.gemm.product import Groups, Method, Product
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import temporary
from kernmill.templates.rows import gated_activation
from kernmill.templates.symbolic import div, least


def _topk_softmax(call: Call, target: Target) -> Iterator[Launch]:
    experts = call["logits"].shape[-1]
    yield Launch(
        "moe/topk_softmax.cc.j2",
        units=call["logits"].rows,
        args={name: call[name] for name in ("logits", "weights", "ids")},
        writes=("weights", "ids"),
        constants={"experts": experts, "k": call["k"], "renormalize": call["renormalize"]},
        work=4 * experts * call["k"],
        scratch=4 * (experts + call["k"]),
    )


def _fused_experts(method: Method, call: Call, target: Target) -> Iterator[Launch]:
    x, (tokens, k), (count, hidden, inner) = call["x"], call["topk_ids"].shape, call["w2"].shape
    rows = tokens * k  # One for each choice of an expert by a token.
    tile_rows = method.tile_rows(rows, count)
    experts, order = temporary("i32", rows), temporary("i32", rows)
    tiles = temporary("i32", least(rows, div(rows, tile_rows) + count), 3)
    yield Launch(
        "moe/sort.cc.j2",
        units=least(rows, 1),
        args={
            "ids": call["topk_ids"],
            "expert_map": call["expert_map"],
            "experts": experts,
            "order": order,
            "tiles": tiles,
            "tile_rows": tile_rows,
        },
        writes=("experts", "order", "tiles"),
        constants={"experts": count, "k": k},
        faults={
            "BAD_ID": bad_index(call.op, "topk_ids", "-1 or the id of an expert"),
            "BAD_MAP": bad_index(call.op, "expert_map", "-1 or an index of w13"),
        },
        team=1024,
        scratch=4 * (2 * count + 1),
    )

    between = "f32" if target.device == "cpu" else x.dtype  # Tensor cores take 16-bit operands.
    gate_up, activated, down = (temporary(between, rows, n) for n in (2 * inner, inner, hidden))
    mode, groups = call["act_quant"], partial(Groups, order, tiles, k)
    first = Product(x, call["w13"], call["w13_bias"], gate_up, mode, groups(first=True))
    second = Product(activated, call["w2"], call["w2_bias"], down, mode, groups(first=False))
    yield from method.launches(first, target)
    yield gated_activation(gate_up, activated, call["activation"], order)
    yield from method.launches(second, target)
    yield Launch(
        "moe/combine.cc.j2",
        units=tokens,
        args={"rows": down, "experts": experts, "shares": call["topk_weights"], "out": call["out"]},
        writes=("out",),
        constants={"k": k, "hidden": hidden},
        work=k * hidden,
        team=team_for(hidden),
    )


KERNELS = (
    Kernel("topk_softmax", "rows", "tuned", _topk_softmax),
    *gemm.kernels("fused_experts", _fused_experts, "w13", "w2"),
)
