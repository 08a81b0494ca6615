"""Ops that treat each row by itself: norms, activations and rotary embedding."""

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError


@op(
    types={"x": "T[..., hidden]", "weight": "float[hidden]"},
    results={"out": "T[..., hidden]"},
    scalars={"eps": Scalar("f32")},
    out_may_be="x",
    generated=True,
)
def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """Divide each row by its root mean square, then multiply it by `weight`."""
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@op(types={"x": "T[..., 2*inner]"}, results={"out": "T[..., inner]"}, generated=True)
def silu_and_mul(x: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    gate, up = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def _rotary_rules(call: Inference) -> None:
    rotated, head_size = 2 * call.sizes["pairs"], call.sizes["head_size"]
    if rotated > head_size:
        raise ArgumentError(
            f"cos_sin_cache: expected at most {head_size} columns, the head size, got {rotated}"
        )


@op(
    types={
        "positions": "index[tokens]",
        "q": "T[tokens, heads, head_size]",
        "k": "T[tokens, kv_heads, head_size]",
        "cos_sin_cache": "float[max_positions, 2*pairs]",
    },
    dynamic=("tokens", "max_positions"),
    writes=("q", "k"),
    pinned=("cos_sin_cache",),
    rules=_rotary_rules,
)
def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor, cos_sin_cache: Tensor, *, neox: bool = True
) -> None:
    """Rotate pairs of each head's leading columns, in place.

    A row of the cache holds a position's cosines, then its sines. Pair i is (i, i + pairs) if
    `neox`, else (2i, 2i + 1). A token at position -1 is left as it is.
    """
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    pairs, real = cos.shape[-1], (positions >= 0)[:, None, None]
    first = slice(0, pairs) if neox else slice(0, 2 * pairs, 2)
    second = slice(pairs, 2 * pairs) if neox else slice(1, 2 * pairs, 2)
    for heads in (q, k):
        x, y = heads[..., first].clone().float(), heads[..., second].clone().float()
        heads[..., first] = torch.where(real, x * cos - y * sin, x)
        heads[..., second] = torch.where(real, y * cos + x * sin, y)
