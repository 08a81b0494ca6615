"""Quantizers to NVFP4."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, view
from kernmill.errors import ArgumentError


def _matrix(name: str, tensor: Tensor) -> Tensor:
    return view(name, tensor, tensor.shape[:-1].numel(), tensor.shape[-1])


def _bytes(scales: Tensor) -> Tensor:
    if not scales.is_contiguous():
        raise ArgumentError(f"output_scale: expected no gaps, got strides {list(scales.stride())}")
    return scales.flatten().view(torch.uint8)


def _swizzled(out: Tensor, scales: Tensor, input: Tensor, factor: Tensor, gated: bool) -> None:
    x, out, room = _matrix("input", input), _matrix("output", out), _bytes(scales)
    due = -(-len(x) // 128) * -(-out.shape[1] // 32) * 512
    if len(room) < due:
        raise ArgumentError(f"output_scale: expected at least {due} bytes, got {len(room)}")
    factor, activation = view("input_scale", factor, 1), "silu" if gated else None
    ops._quantize_swizzled(x, out, room, factor, activation=activation, stepwise=gated)


def scaled_fp4_quant(
    output: Out,
    input: Tensor,
    output_scale: Out,
    input_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
) -> None:
    """Divides exactly."""
    if is_sf_swizzled_layout:
        _swizzled(output, output_scale, input, input_scale, gated=False)
        return
    x, out, factor = _matrix("input", input), _matrix("output", output), input_scale
    scales = view("output_scale", _bytes(output_scale), len(x), x.shape[1] // 16)
    scales, factor = scales.view(torch.float8_e4m3fn), view("input_scale", factor, 1)
    ops.quantize_rows(x, "nvfp4", global_scale=factor, out=out, scales_out=scales)


def silu_and_mul_nvfp4_quant(
    out: Out, output_block_scale: Out, input: Tensor, input_global_scale: Tensor
) -> None:
    _swizzled(out, output_block_scale, input, input_global_scale, gated=True)


def _by_experts(activation: str | None) -> Callable[..., None]:
    def quantize(
        output: Out,
        output_scale: Out,
        input: Tensor,
        input_global_scale: Tensor,
        input_offset_by_experts: Tensor,
        output_scale_offset_by_experts: Tensor,
    ) -> None:
        """Rows of no expert, and the padding of an expert's scales, are not written."""
        scales = _bytes(output_scale), input_global_scale
        starts = input_offset_by_experts, output_scale_offset_by_experts
        ops._quantize_swizzled(input, output, *scales, *starts, activation, bool(activation))

    return quantize


scaled_fp4_experts_quant = _by_experts(None)
silu_and_mul_scaled_fp4_experts_quant = _by_experts("silu")
