"""Matrix products that no microkernel serves. Sums have 32 bits or more, and round once."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.passes.aten.conversions import widened
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import aten, is_empty, rule


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, or two batches of them."""
    a, b, shape = widened(a), widened(b), (*a.shape[:-1], b.shape[-1])
    if is_empty(a):
        return a.new_zeros(shape)
    op = aten.mm.default if a.dim() == 2 else aten.bmm.default
    return current().emit(op, a, b, like=(shape, a.dtype))


def _added(bias: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a beta of 0, not even a NaN in the bias counts."""
    if not product.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    return product * alpha + widened(bias) * beta if beta else product * alpha


def _matrix_vector(a: Tensor, b: Tensor) -> Tensor:
    return (widened(a) * widened(b)).sum(-1)


rule("mm", "bmm")(lambda out, a, b, *_: _product(a, b))
rule("mv", "dot", "vdot")(lambda out, a, b: _matrix_vector(a, b))


@rule("addmm", "baddbmm")
def _addmm(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return _added(bias, _product(a, b), **scales)


@rule("addbmm")
def _addbmm(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return _added(bias, _product(a, b).sum(0), **scales)


@rule("addmv")
def _addmv(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return _added(bias, _matrix_vector(a, b), **scales)


@rule("_trilinear")
def _trilinear(out: Tensor, *args: Any) -> Tensor:
    """Three tensors, the axes to insert into each, and the axes to sum their product over."""
    factors = (reduce(torch.unsqueeze, sorted(args[3 + n]), widened(args[n])) for n in range(3))
    return reduce(torch.mul, factors).sum(args[6])


@rule("_cdist_forward")
def _distances(out: Tensor, a: Tensor, b: Tensor, order: float, *_: Any) -> Tensor:
    """Unlike torch's norms, it keeps NaN at order 0, and passes over it at infinity."""
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    if order == 0:
        return gaps.abs().ceil().clamp(max=1).sum(-1)
    gaps = gaps.masked_fill(gaps.isnan(), 0) if order == torch.inf else gaps
    return torch.linalg.vector_norm(gaps, order, -1)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention` drops the second result, which serves the backward pass."""
    mask, scale = options.get("attn_mask"), options.get("scale")
    attention = aten._scaled_dot_product_attention_math
    result, _ = attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=True)
    return result, torch.zeros_like(out[1])
