"""Quantizers to fp8 and int8, alone and after a norm or an activation."""

from typing import Any

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, view
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import FP8_MAX

_FP8, _INT8 = torch.float8_e4m3fn, torch.int8
_TOP = {_FP8: FP8_MAX, _INT8: 127.0}
_MIN_SCALE = {_FP8: 1 / (FP8_MAX * 512), _INT8: 2.0**-23}


def _codes(out: Tensor, *dtypes: torch.dtype) -> Tensor:
    if out.dtype == torch.float8_e4m3fnuz:
        raise UnsupportedError("out: float8_e4m3fnuz is not supported; use float8_e4m3fn")
    if out.dtype not in dtypes:
        raise ArgumentError(f"out: expected dtype {' or '.join(map(str, dtypes))}, got {out.dtype}")
    return out


def _fitted(name: str, tensor: Tensor, input: Tensor, columns: int) -> Tensor:
    """With the input's leading axes. vLLM's callers pass results with others, or spare rows."""
    if tensor.shape == (shape := (*input.shape[:-1], columns)):
        return tensor
    if columns > 1 and tensor.shape[-1] != columns and tensor.dim() > 1:  # Then none are spare.
        return view(name, tensor, *shape)
    matrix = view(name, tensor, tensor.numel() // max(columns, 1), columns)
    return view(name, matrix[: input.shape[:-1].numel()], *shape)


def _out(out: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    return _fitted("out", _codes(out, dtype), input, input.shape[-1])


def _one(name: str, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else view(name, tensor, 1)


def _static(out: Tensor, input: Tensor, scale: Tensor, **options: Any) -> None:
    ops._quantize_static(input, out, view("scale", scale, 1, 1), **options)


def _dynamic(out: Tensor, input: Tensor, scales: Tensor, groups: int, **options: Any) -> None:
    ops._quantize_dynamic(
        input, out, view("scales", scales, *input.shape[:-1], groups, 1), **options
    )


def _per_token(
    out: Tensor, input: Tensor, scales: Tensor, limit: Tensor | None, groups: int = 1, **more: Any
) -> None:
    bounds = {"top": _TOP[out.dtype], "min_scale": _MIN_SCALE[out.dtype]}
    _dynamic(out, input, scales, groups, limit=_one("scale_ub", limit), **bounds, **more)


def _groups(input: Tensor, group_size: int) -> int:
    if group_size < 1 or input.shape[-1] % group_size:
        raise ArgumentError(
            f"group_size: expected a divisor of {input.shape[-1]}, got {group_size}"
        )
    return input.shape[-1] // group_size


def _per_group(
    input: Tensor,
    out: Tensor,
    scales: Tensor,
    group: int,
    eps: float,
    low: float,
    high: float,
    power_of_two: bool,
) -> None:
    if not low <= -high < 0 or high > _TOP[out.dtype]:
        raise UnsupportedError(
            f"the codes' range: expected a maximum in (0, {_TOP[out.dtype]}] and a minimum of at"
            f" most its negative, got [{low}, {high}]"
        )
    groups = _groups(input, group)
    columns = -(-groups // 4) if scales.dtype == torch.int32 else groups
    options = {"power_of_two": power_of_two, "truncate": out.dtype == _INT8}
    _dynamic(out, input, scales, columns, group=group, top=high, min_scale=eps / high, **options)


def static_scaled_fp8_quant(
    out: Out, input: Tensor, scale: Tensor, group_shape: list[int] | None = None
) -> None:
    """NaN stays NaN."""
    sizes = input.shape[:-1].numel(), input.shape[-1]
    if scale.numel() == 1:
        scale = scale.view(1, 1)
    elif group_shape is not None:
        pairs = list(zip(sizes, group_shape, strict=False))
        if len(group_shape) != 2 or any(g != -1 and (g < 1 or n % g) for n, g in pairs):
            raise ArgumentError(
                f"group_shape: expected divisors of {list(sizes)} or -1, got {group_shape}"
            )
        blocks = tuple(1 if g == -1 else n // g for n, g in pairs)
        if scale.dim() == 2 and scale.shape != blocks:
            raise ArgumentError(f"scale: expected shape {list(blocks)}, got {list(scale.shape)}")
        scale = view("scale", scale, *blocks)
    if scale.dim() != 2 or sizes[0] % (len(scale) or sizes[0] + 1):
        raise ArgumentError(
            f"scale: expected one value, a group_shape, or a shape that divides {list(sizes)},"
            f" got {list(scale.shape)}"
        )
    ops._quantize_static(input, _out(out, input, _FP8), scale)


def dynamic_scaled_fp8_quant(out: Out, input: Tensor, scale: Out) -> None:
    """NaN stays NaN. All zeros give codes of zero."""
    ops._quantize_tensor(input, _out(out, input, _FP8), _one("scale", scale))


def dynamic_per_token_scaled_fp8_quant(
    out: Out, input: Tensor, scale: Out, scale_ub: Tensor | None = None
) -> None:
    """NaN stays NaN."""
    _per_token(_out(out, input, _FP8), input, _fitted("scale", scale, input, 1), scale_ub)


def static_scaled_int8_quant(
    out: Out, input: Tensor, scale: Tensor, azp: Tensor | None = None
) -> None:
    """Multiplies by the scale's reciprocal."""
    _static(_out(out, input, _INT8), input, scale, zero=_one("azp", azp))


def dynamic_scaled_int8_quant(out: Out, input: Tensor, scales: Out, azp: Out | None = None) -> None:
    """A constant row comes out exact."""
    zeros = None if azp is None else view("azp", azp, *input.shape[:-1], 1)
    _dynamic(_out(out, input, _INT8), input, scales, 1, zeros=zeros, top=127.0)


def per_token_group_quant_fp8(
    input: Tensor,
    output_q: Out,
    output_s: Out,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool,
) -> None:
    """NaN stays NaN."""
    out = _codes(output_q, _FP8)
    _per_group(input, out, output_s, group_size, eps, fp8_min, fp8_max, scale_ue8m0)


per_token_group_fp8_quant = per_token_group_quant_fp8


def per_token_group_quant_int8(
    input: Tensor,
    output_q: Out,
    output_s: Out,
    group_size: int,
    eps: float,
    int8_min: float,
    int8_max: float,
) -> None:
    out = _codes(output_q, _INT8)
    _per_group(input, out, output_s, group_size, eps, int8_min, int8_max, False)


def per_token_group_quant_8bit_packed(
    input: Tensor,
    output_q: Out,
    output_s: Out,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
) -> None:
    """Rows of padding are not written."""
    if output_s.dtype != torch.int32:
        raise ArgumentError(f"output_s: expected dtype torch.int32, got {output_s.dtype}")
    out = _codes(output_q, _FP8, _INT8)
    _per_group(input, out, output_s, group_size, eps, fp8_min, fp8_max, True)


per_token_group_fp8_quant_packed = per_token_group_quant_8bit_packed


def silu_and_mul_quant(out: Out, input: Tensor, scale: Tensor) -> None:
    _static(_codes(out, _FP8), input, scale, activation="silu", stepwise=True)


def persistent_masked_m_silu_mul_quant(
    input: Tensor, counts: Tensor, y_q: Out, y_s: Out, use_ue8m0: bool
) -> None:
    """`y_s` of int32 takes packed exponents."""
    ops._quantize_dynamic(
        input,
        _codes(y_q, _FP8),
        y_s[..., None],
        group=128,
        min_scale=1e-10 / FP8_MAX,
        power_of_two=use_ue8m0,
        counts=counts,
        activation="silu",
        stepwise=True,
    )


def _norm(weight: Tensor, eps: float, residual: Tensor | None) -> dict[str, Any]:
    return {"norm_weight": weight, "eps": eps, "residual": residual, "stepwise": True}


def rms_norm_static_fp8_quant(
    out: Out, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    _static(_codes(out, _FP8), input, scale, **_norm(weight, epsilon, None))


def fused_add_rms_norm_static_fp8_quant(
    out: Out, input: Tensor, residual: Out, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    _static(_codes(out, _FP8), input, scale, **_norm(weight, epsilon, residual))


def rms_norm_dynamic_per_token_quant(
    out: Out,
    input: Tensor,
    weight: Tensor,
    scales: Out,
    epsilon: float,
    scale_ub: Tensor | None = None,
    residual: Out | None = None,
) -> None:
    norm = _norm(weight, epsilon, residual)
    _per_token(_codes(out, _FP8, _INT8), input, scales, scale_ub, **norm)


def rms_norm_per_block_quant(
    out: Out,
    input: Tensor,
    weight: Tensor,
    scales: Out,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Out | None,
    group_size: int,
    is_scale_transposed: bool,
) -> None:
    """Groups of 16, 32, 64, 128 or 256."""
    groups, norm = _groups(input, group_size), _norm(weight, epsilon, residual)
    if is_scale_transposed and scales.is_contiguous():  # Else its strides say so already.
        scales = view("scales", scales, groups, input.shape[:-1].numel()).T
    _per_token(_codes(out, _FP8, _INT8), input, scales, scale_ub, groups, group=group_size, **norm)
