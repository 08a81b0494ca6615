"""Activations, norms, rotary embedding and the quantizer."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, copy_of, torch_op, view
from kernmill.compat._rotary import rotate


def silu_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.silu_and_mul(input)


def gelu_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.gated_activation(input, "gelu")


def gelu_tanh_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.gated_activation(input, "gelu_tanh")


def rmsnorm_cpu(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps)


def gemma_rmsnorm_cpu(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps, unit_offset=True)


gemma3_rmsnorm_cpu = gemma_rmsnorm_cpu


def l2norm_cpu(input: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, eps=eps)


def fused_rmsnorm_gated_cpu(input: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps, gate=gate)


def fused_add_rmsnorm_cpu(input: Out, residual: Out, weight: Tensor, eps: float) -> None:
    ops.rms_norm(input, weight, eps=eps, residual=residual, out=input)


def gemma_fused_add_rmsnorm_cpu(input: Out, residual: Out, weight: Tensor, eps: float) -> None:
    ops.rms_norm(input, weight, eps=eps, residual=residual, unit_offset=True, out=input)


def layernorm_cpu(input: Out, weight: Tensor, eps: float) -> None:
    ops.layer_norm(input, weight, eps=eps, out=input)


def fused_add_layernorm_cpu(input: Out, residual: Out, weight: Tensor, eps: float) -> None:
    ops.layer_norm(input, weight, eps=eps, residual=residual, out=input)


@torch_op(composite=True)
def rotary_embedding_cpu(
    positions: Tensor,
    query: Out,
    key: Out,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    """Inputs of three axes are copied first; others are returned themselves."""
    if query.dim() == 3:
        query, key = copy_of(query), copy_of(key)
    if query.dim() == 4:
        positions = view("positions", positions, *query.shape[:2])
    rotate(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def per_token_quant_int8_cpu(A: Tensor) -> tuple[Tensor, Tensor]:
    """Ties round to even."""
    codes = A.new_empty(A.shape, dtype=torch.uint8)
    scales = A.new_empty(A.shape[:-1], dtype=torch.float32)
    ops._quantize_dynamic(A, codes, scales[..., None, None], top=127.0, min_scale=1e-7 / 127)
    return codes, scales
