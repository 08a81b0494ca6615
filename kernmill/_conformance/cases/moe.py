"""The experts' layer."""

from collections.abc import Sequence
from typing import Any

import torch

from kernmill._conformance.cases.common import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    Calls,
    case,
    randn,
    weight,
)


def fused_experts(
    dtype: torch.dtype, hidden: int, inner: int, kind: Any = None, extras: bool = False,
    tokens: Sequence[int] = (1, 9, 75, 0), **options: Any,
) -> Calls:  # fmt: skip
    experts, k, projected = 5, 2, inner * (2 if options.get("gate", "first") else 1)
    args = {
        "w13": weight(dtype, (experts, projected, hidden), kind),
        "w2": weight(dtype, (experts, hidden, inner), kind),
    }
    if extras:
        args["w13_bias"], args["w2_bias"] = (
            randn(dtype, experts, projected),
            randn(F32, experts, hidden),
        )
        args["expert_map"] = torch.tensor([4, 0, -1, 3, 1, 2, -1], dtype=torch.int32)
    for count in tokens:
        scores = torch.randn(count, 7 if extras else experts)
        scores[:, 0] += 3  # More rows than one tile holds.
        shares, ids = scores.softmax(-1).topk(k)
        ids[4:5], ids[5:6, 1] = -1, -1
        routing = {"topk_weights": shares, "topk_ids": ids if extras else ids.int()}
        yield {"x": randn(dtype, count, hidden), **args, **routing, **options}


def batched_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    args = {"weight": weight(dtype, (3, n, k), None), "bias": randn(dtype, 3, n)}
    for rows in (1, 17, 140, 0):
        yield {"x": randn(dtype, 3, rows, k), **args}


def grouped_linear(dtype: torch.dtype, n: int, k: int, kind: Any = None, **options: Any) -> Calls:
    args = {"weight": weight(dtype, (4, n, k), kind), "bias": randn(F32, 4, n), **options}
    for tokens in (3, 20, 70, 130, 0):
        ids = torch.randint(-1, 4, (tokens, 2), dtype=torch.int32)
        yield {"x": randn(dtype, tokens, k), "ids": ids, **args}


def sum_experts(dtype: torch.dtype, k: int, hidden: int, weighted: bool = False) -> Calls:
    for tokens in (1, 9, 0):
        weights = randn(F32, tokens, k) if weighted else None
        yield {"x": randn(dtype, tokens, k, hidden), "weights": weights}


CASES = [
    case(batched_linear, BF16, 40, 64, strided=True),
    case(grouped_linear, F16, 40, 64, strided=True),
    case(grouped_linear, BF16, 48, 128, INT8, act_quant="int8"),
    case(sum_experts, BF16, 3, 1096),
    case(sum_experts, F32, 2, 21, weighted=True, strided=True),
    case(
        fused_experts,
        F32,
        64,
        40,
        extras=True,
        activation="gelu",
        tokens=(1, 9, 130),
        portable=True,
    ),
    case(fused_experts, BF16, 136, 64, tokens=(1, 20, 75, 170, 0)),
    case(fused_experts, F16, 50, 21, extras=True, activation="gelu_tanh", strided=True),
    case(fused_experts, F32, 96, 32, ("int8", 32, False), activation="gelu_tanh"),
    case(fused_experts, BF16, 128, 96, ("int4", 64, True), portable=True),
    case(fused_experts, F16, 64, 64, INT8, extras=True, activation="swigluoai", gate="even"),
    case(fused_experts, BF16, 128, 64, ("int4", 32, False), act_quant="int8"),
    case(fused_experts, F16, 128, 64, INT8, act_quant="int8"),
    case(fused_experts, BF16, 72, 40, extras=True, activation="relu2", gate=None, tokens=(1, 75)),
    case(fused_experts, F32, 40, 24, gate=None, weights_on_input=True, tokens=(9,)),
    case(
        fused_experts,
        BF16,
        256,
        256,
        ("fp8", 128, True),
        extras=True,
        tokens=(1, 9, 75),
        act_quant="fp8",
        activation="silu_clamped",
        gate="second",
        limit=1.0,
        weights_on_input=True,
    ),
    case(fused_experts, BF16, 72, 44, FP8, tokens=(3, 140)),
    case(fused_experts, BF16, 128, 64, FP8, act_quant="fp8", extras=True, tokens=(3, 20, 140)),
]
