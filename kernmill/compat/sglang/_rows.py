"""Activations, norms, rotary embedding, the quantizer and the threads' places."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _pinning
from kernmill.compat._arguments import view
from kernmill.compat._engine import sglang
from kernmill.compat._rotary import rotate


@sglang("silu_and_mul")
def silu_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.silu_and_mul(input)


@sglang("gated_activation")
def gelu_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.gated_activation(input, "gelu")


@sglang("gated_activation")
def gelu_tanh_and_mul_cpu(input: Tensor) -> Tensor:
    return ops.gated_activation(input, "gelu_tanh")


@sglang("rms_norm")
def rmsnorm_cpu(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps)


@sglang("rms_norm", also="gemma3_rmsnorm_cpu")
def gemma_rmsnorm_cpu(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps, unit_offset=True)


@sglang("rms_norm")
def l2norm_cpu(input: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, eps=eps)


@sglang("rms_norm")
def fused_rmsnorm_gated_cpu(input: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(input, weight, eps=eps, gate=gate)


@sglang("rms_norm", writes="input residual")
def fused_add_rmsnorm_cpu(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    ops.rms_norm(input, weight, eps=eps, residual=residual, out=input)


@sglang("rms_norm", writes="input residual")
def gemma_fused_add_rmsnorm_cpu(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> None:
    ops.rms_norm(input, weight, eps=eps, residual=residual, unit_offset=True, out=input)


@sglang("layer_norm", writes="input")
def layernorm_cpu(input: Tensor, weight: Tensor, eps: float) -> None:
    ops.layer_norm(input, weight, eps=eps, out=input)


@sglang("layer_norm", writes="input residual")
def fused_add_layernorm_cpu(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    ops.layer_norm(input, weight, eps=eps, residual=residual, out=input)


@sglang(
    "rotary_embedding",
    writes="query key",
    note="Inputs of three axes are copied first; others are returned themselves",
    composite=True,
)
def rotary_embedding_cpu(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    if query.dim() == 3:
        query, key = (t.clone(memory_format=torch.contiguous_format) for t in (query, key))
    if query.dim() == 4:
        positions = view("positions", positions, *query.shape[:2])
    rotate(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


@sglang("_quantize_dynamic", note="Ties round to even")
def per_token_quant_int8_cpu(A: Tensor) -> tuple[Tensor, Tensor]:
    codes = A.new_empty(A.shape, dtype=torch.uint8)
    scales = A.new_empty(A.shape[:-1], dtype=torch.float32)
    ops._quantize_dynamic(A, codes, scales[..., None, None], top=127.0, min_scale=1e-7 / 127)
    return codes, scales


sglang("set_num_threads", schema=_pinning.SCHEMA, note=_pinning.NOTE)(_pinning.init_cpu_threads_env)
