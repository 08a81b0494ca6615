"""Matrix products. Sums have 32 bits or more, and round once."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernmill.compiler.passes.aten.conversions import widened
from kernmill.compiler.passes.aten.recorder import UNSERVED, current
from kernmill.compiler.passes.aten.table import aten, is_empty, rule

_SHALLOW = 4  # Up to so many terms, a product fuses with its neighbours as a plain sum.


def _product(a: Tensor, b: Tensor, dtype: Any = None, bias: Tensor | None = None) -> Tensor:
    """Of two matrices, or two batches of them. It has `dtype`, or else 32 bits or more."""
    recorder, (*batch, m, k), n = current(), a.shape, b.shape[-1]
    is_thin = (isinstance(k, int) and k <= _SHALLOW) or (isinstance(n, int) and n == 1)
    if recorder.prints and a.is_floating_point() and not (is_thin or is_empty(a)):
        out = {"out": recorder.blank((*(batch or [1]), m, n), dtype or torch.float32)}
        a, b = (x if batch else x[None] for x in (a, b))
        return recorder.launch("matmul", out, a=a, b=b, bias=bias)[0].reshape(*batch, m, n)
    if not (is_empty(a) or (is_thin and recorder.prints)):
        recorder.note_slow("GEMM kernels", "take only floats" if recorder.prints else UNSERVED)
    a, b = widened(a), widened(b)
    if is_empty(a):
        product = a.new_zeros(*batch, m, n)
    elif recorder.prints:
        product = (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    else:
        op = aten.bmm.default if batch else aten.mm.default
        product = recorder.emit(op, a, b, like=((*batch, m, n), a.dtype))
    return product if bias is None else product + widened(bias)


def _added(bias: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a beta of 0, not even a NaN in the bias counts."""
    if not product.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    return product * alpha + widened(bias) * beta if beta else product * alpha


def _matrix_vector(a: Tensor, b: Tensor) -> Tensor:
    return (widened(a) * widened(b)).sum(-1)


rule("mm", "bmm")(lambda out, a, b, *_: _product(a, b, out.dtype))
rule("mv", "dot", "vdot")(lambda out, a, b: _matrix_vector(a, b))


@rule("addmm", "baddbmm")
def _addmm(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    is_row = a.dim() == 2 and bias.dim() == 1 and statically_known_true(bias.shape[0] == b.shape[1])
    if is_row and all(scale == 1 for scale in scales.values()):
        return _product(a, b, out.dtype, bias)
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
    current().note_slow("GEMM kernels", "do not compute distances")
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    if order == 0:
        return gaps.abs().ceil().clamp(max=1).sum(-1)
    gaps = gaps.masked_fill(gaps.isnan(), 0) if order == torch.inf else gaps
    return torch.linalg.vector_norm(gaps, order, -1)
