"""CUTLASS's products of quantized activations and weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import Out, per_row, with_axes
from kernmill.compat._encodings import byte_encoding, byte_weight, fp4_encoding, scale_tiles
from kernmill.compat._weights import FEW_ROWS, Stored, weight_of
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import short_name
from kernmill.targets import TARGETS


def _gemv(
    out: Tensor, a: Tensor, a_scales: Tensor, rows: Tensor, scales: Tensor, *rest: Any
) -> None:
    operands = a, a_scales[..., None], rows, scales[..., None]
    ops._byte_gemv(*operands, *rest, out_dtype=short_name(out.dtype), out=out)


def cutlass_scaled_mm(
    out: Out, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    """Slow above 4 rows, where it repacks at each call."""
    in_blocks = a_scales.dim() == b_scales.dim() == 2 and b_scales.numel() not in (1, b.shape[-1])
    in_blocks |= a_scales.shape == (len(a), groups := -(-a.shape[-1] // 128)) and groups > 1
    rows = with_axes("b", b, "K", "N").T
    if in_blocks:
        scales, block = with_axes("b_scales", b_scales, "K/128", "N/128").T, (128, 128)
    else:
        a_scales, scales, block = per_row("a_scales", a_scales, a), b_scales.reshape(-1, 1), None
    if len(a) <= FEW_ROWS:
        _gemv(out, a, a_scales, rows, scales, bias)
    else:
        _gemm.scaled_mm(out, a, a_scales, byte_weight(rows, scales, block), bias)


def cutlass_scaled_mm_azp(
    out: Out,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None,
    bias: Tensor | None,
) -> None:
    """Slow above 4 rows, where it repacks at each call."""
    if azp_adj.numel() != b.shape[1] or azp_adj.dtype != torch.int32:
        raise ArgumentError(
            f"azp_adj: expected {b.shape[1]} of int32, got {azp_adj.numel()} of {azp_adj.dtype}"
        )
    rows, a_scales = with_axes("b", b, "K", "N").T, per_row("a_scales", a_scales, a)
    zeros = per_row("azp", azp_adj.new_ones(1) if azp is None else azp, a)
    if len(a) <= FEW_ROWS:
        _gemv(out, a, a_scales, rows, b_scales.reshape(-1, 1), bias, zeros, azp_adj.flatten())
        return
    # The caller's column sums, which may include a zero point, take the place of the weight's.
    kind, parts = byte_encoding(rows, b_scales)
    parts["row_sums"] = Stored(azp_adj.reshape(1, -1), "columns", {"factors": b_scales.flatten()})
    weight = weight_of(replace(kind, inputs="asymmetric"), parts)
    _gemm.scaled_mm(out, a, a_scales, weight, bias, zeros)


def cutlass_scaled_fp4_mm(
    D: Out, A: Tensor, B: Tensor, A_sf: Tensor, B_sf: Tensor, alpha: Tensor
) -> None:
    """Needs no FP4 units. Slow, since it repacks at each call."""
    scales = scale_tiles("A_sf", A_sf, len(A), 2 * A.shape[-1]).view(torch.uint8)
    weight = weight_of(*fp4_encoding(B, B_sf, B.new_ones(1, dtype=torch.float32)))
    ops._fp4_linear(A, scales, weight, alpha.view(-1), out_dtype=short_name(D.dtype), out=D)


def cutlass_scaled_mm_supports_fp8(cuda_device_capability: int) -> bool:
    """True for every GPU that kernmill has a target for."""
    return f"cuda-sm{cuda_device_capability}" in TARGETS


cutlass_scaled_mm_supports_block_fp8 = cutlass_scaled_mm_supports_fp8
cutlass_scaled_mm_supports_fp4 = cutlass_scaled_mm_supports_fp8
cutlass_group_gemm_supported = cutlass_sparse_scaled_mm_supported = cutlass_scaled_mm_supports_fp8
