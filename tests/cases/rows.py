"""Norms, activations and rotary embedding."""

import torch

from cases.common import BF16, F16, F32, case, randn


def rms_norm(dtype, hidden, leading=((1,), (7,), (0,)), weight_dtype=None):
    for shape in leading:
        x = randn(dtype, *shape, hidden, scale=3)
        yield {"x": x, "weight": randn(weight_dtype or dtype, hidden), "eps": 0.5}


def silu_and_mul(dtype, inner, leading=((1,), (9,), (0,))):
    for shape in leading:
        yield {"x": randn(dtype, *shape, 2 * inner, scale=4)}


def rotary_embedding(dtype, size, rotated, neox, index=torch.int64):
    angles = torch.rand(50, rotated // 2) * 6
    for tokens in (1, 11, 0):
        q, k, _ = randn(dtype, tokens, 9, size).split([5, 2, 2], 1)
        positions = torch.randint(50, (tokens,), dtype=index)
        positions[3:4] = -1
        cache = torch.cat((angles.cos(), angles.sin()), 1).to(F32 if neox else dtype)
        yield {"positions": positions, "q": q, "k": k, "cos_sin_cache": cache, "neox": neox}


CASES = [
    case(rms_norm, F32, 576, portable=True),
    case(rms_norm, F16, 3584, portable=True),
    case(
        rms_norm, BF16, 111, leading=((2, 3), (1, 5)), weight_dtype=F32, strided=True, portable=True
    ),
    case(rms_norm, F16, 1, leading=((),)),
    case(silu_and_mul, F32, 1536, portable=True),
    case(silu_and_mul, F16, 13, strided=True, portable=True),
    case(silu_and_mul, BF16, 4104, leading=((2, 3),)),
    case(rotary_embedding, F32, 64, 64, True),
    case(rotary_embedding, F16, 100, 44, False, index=torch.int32, strided=True, portable=True),
    case(rotary_embedding, BF16, 128, 128, False),
    case(rotary_embedding, BF16, 40, 20, True, strided=True),
]
