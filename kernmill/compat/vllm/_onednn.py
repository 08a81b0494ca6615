"""The CPU back end's products, whose weights are prepared beforehand."""

import itertools
from typing import Any

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import Out, copy_of, per_row, view, with_axes
from kernmill.errors import ArgumentError
from kernmill.runtime.weight import Weight

_WEIGHTS: dict[int, Tensor | Weight] = {}
_HANDLES = itertools.count(1)


def _keep(weight: Tensor | Weight) -> int:
    _WEIGHTS[handle := next(_HANDLES)] = weight
    return handle


def _kept(handle: int, *kinds: type) -> Any:
    if not isinstance(weight := _WEIGHTS.get(handle), kinds):
        raise ArgumentError(f"handler: expected a live one that was made for this op, got {handle}")
    return weight


def _like_rows(c: Tensor, a: Tensor) -> Tensor:
    """vLLM flattens the leading axes of a, but not those of c."""
    return view("c", c, *a.shape[:-1], *c.shape[-1:])


def _matrix(b: Tensor) -> Tensor:
    return with_axes("b", b, "K", "N").detach().T


def create_onednn_scaled_mm_handler(
    b: Tensor,
    b_scales: Tensor,
    output_type: torch.dtype,
    dynamic_act_quant: bool,
    use_azp: bool,
    primitive_cache_size: int,
) -> int:
    """One handler serves every output type and count of scales."""
    weight = formats.from_int8(_matrix(b), b_scales.flatten(), input_symmetric=not use_azp)
    return _keep(weight.to(b.device))


def onednn_scaled_mm(
    c: Out,
    a: Tensor,
    a_scales: Tensor,
    azp: Tensor | None,
    azp_adj: Tensor | None,
    bias: Tensor | None,
    handler_tensor: Tensor,
) -> None:
    """The handler has its own sums, so `azp_adj` is not needed."""
    weight = _kept(int(handler_tensor), Weight)
    if (azp is not None) != (use_azp := weight._type.asymmetric_inputs):
        raise ArgumentError(f"azp: expected {'one' if use_azp else 'None'} for use_azp={use_azp}")
    zeros = None if azp is None else per_row("azp", azp, a)
    _gemm.scaled_mm(_like_rows(c, a), a, per_row("a_scales", a_scales, a), weight, bias, zeros)


def create_onednn_mm_handler(b: Tensor, primitive_cache_size: int) -> int:
    return _keep(copy_of(_matrix(b)))


def onednn_mm(c: Out, a: Tensor, bias: Tensor | None, handler_tensor: Tensor) -> None:
    ops.linear(a, _kept(int(handler_tensor), Tensor), bias, out=_like_rows(c, a))


def release_dnnl_matmul_handler(handler: int) -> None:
    _kept(handler, Tensor, Weight)
    del _WEIGHTS[handler]


def is_onednn_acl_supported() -> bool:
    """False: kernmill does not use the Arm Compute Library."""
    return False
