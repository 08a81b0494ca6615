"""Norms, activations, rotary embedding and the Hadamard transform."""

from collections.abc import Sequence
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Calls, Shape, case, randn

LEADING = ((1,), (7,), (0,))


def rms_norm(
    dtype: torch.dtype, hidden: int, leading: Sequence[Shape] = LEADING,
    weight_dtype: torch.dtype | None = None, rows: str = "", **options: Any,
) -> Calls:  # fmt: skip
    """`rows` names the further arguments that are shaped like x."""
    for shape in leading:
        x = randn(dtype, *shape, hidden, scale=3)
        args = {"x": x, "weight": randn(weight_dtype or dtype, hidden), "eps": 0.5}
        yield args | {name: randn(dtype, *shape, hidden) for name in rows.split()} | options


def layer_norm(dtype: torch.dtype, hidden: int, **options: Any) -> Calls:
    for args in rms_norm(dtype, hidden, **options):
        yield args | {"x": args["x"] + 20, "bias": randn(dtype, hidden)}


def activation(dtype: torch.dtype, hidden: int, name: str) -> Calls:
    for shape in LEADING:
        yield {"x": randn(dtype, *shape, hidden, scale=3), "activation": name}


def silu_and_mul(
    dtype: torch.dtype, inner: int, leading: Sequence[Shape] = ((1,), (9,), (0,))
) -> Calls:
    for shape in leading:
        yield {"x": randn(dtype, *shape, 2 * inner, scale=4)}


def gated_activation(dtype: torch.dtype, inner: int, **options: Any) -> Calls:
    for args in silu_and_mul(dtype, inner):
        yield args | options


def rotary_embedding(
    dtype: torch.dtype, size: int, rotated: int, neox: bool, index: torch.dtype = torch.int64,
    normed: bool = False, **options: Any,
) -> Calls:  # fmt: skip
    angles = torch.rand(50, rotated // 2) * 6
    for tokens in (1, 11, 0):
        q, k, _ = randn(dtype, tokens, 9, size).split([5, 2, 2], 1)
        positions = torch.randint(50, (tokens,), dtype=index)
        positions[3:4] = -1
        cache = torch.cat((angles.cos(), angles.sin()), 1).to(F32 if neox else dtype)
        args = {"positions": positions, "q": q, "k": k, "cos_sin_cache": cache, "neox": neox}
        if normed:
            args |= {"q_weight": randn(dtype, size), "k_weight": randn(dtype, size), "eps": 0.25}
        yield args | options


def hadamard_transform(dtype: torch.dtype, n: int) -> Calls:
    for rows in (1, 3, 0):
        yield {"x": randn(dtype, rows, n)}


CASES = [
    case(rms_norm, F32, 576, portable=True),
    case(rms_norm, F16, 3584, rows="residual", unit_offset=True),
    case(
        rms_norm, BF16, 111, leading=((2, 3), (1, 5)), weight_dtype=F32, strided=True, portable=True
    ),
    case(rms_norm, F16, 1, leading=((),), weight=None),
    case(rms_norm, BF16, 128, leading=((19,),), rows="residual gate", stepwise=True),
    case(rms_norm, F16, 33000, leading=((2,),)),
    case(layer_norm, F32, 777, strided=True, portable=True),
    case(activation, F32, 2056, "gelu_quick"),
    case(activation, F16, 45, "gelu_new", strided=True),
    case(silu_and_mul, F32, 1536, portable=True),
    case(silu_and_mul, F16, 13, strided=True, portable=True),
    case(silu_and_mul, BF16, 4104, leading=((2, 3),)),
    case(gated_activation, BF16, 256, activation="gelu", gate="second", stepwise=True),
    case(gated_activation, F32, 75, activation="swigluoai", gate="even", limit=3.0, portable=True),
    case(gated_activation, F32, 40, activation="situ"),
    case(rotary_embedding, F32, 64, 64, True),
    case(rotary_embedding, F16, 100, 44, False, index=torch.int32, strided=True, portable=True),
    case(rotary_embedding, BF16, 128, 128, False, k=None),
    case(rotary_embedding, BF16, 40, 20, True, normed=True, strided=True),
    case(rotary_embedding, F16, 128, 96, True, normed=True, stepwise=True),
    case(hadamard_transform, F32, 8192),
    case(hadamard_transform, BF16, 4, strided=True),
]
