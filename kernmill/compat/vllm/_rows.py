"""Activations, norms and rotary embedding. They round where vLLM's kernels for the device do."""

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import view
from kernmill.compat._engine import vllm
from kernmill.compat._rotary import rotate

_gated, _plain = vllm("gated_activation", writes="out"), vllm("activation", writes="out")


@_gated
def silu_and_mul(out: Tensor, input: Tensor) -> None:
    ops.gated_activation(input, "silu", stepwise=True, out=out)


@_gated
def mul_and_silu(out: Tensor, input: Tensor) -> None:
    ops.gated_activation(input, "silu", gate="second", stepwise=True, out=out)


@_gated
def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    ops.gated_activation(input, "gelu", stepwise=True, out=out)


@_gated
def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    ops.gated_activation(input, "gelu_tanh", stepwise=True, out=out)


@_gated
def fatrelu_and_mul(out: Tensor, input: Tensor, threshold: float) -> None:
    ops.gated_activation(input, "relu", threshold=threshold, out=out)


@_gated
def swigluoai_and_mul(out: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    ops.gated_activation(input, "swigluoai", gate="even", alpha=alpha, limit=limit, out=out)


@_plain
def gelu_new(out: Tensor, input: Tensor) -> None:
    ops.activation(input, "gelu_new", out=out)


@_plain
def gelu_fast(out: Tensor, input: Tensor) -> None:
    ops.activation(input, "gelu_fast", out=out)


@_plain
def gelu_quick(out: Tensor, input: Tensor) -> None:
    ops.activation(input, "gelu_quick", out=out)


@vllm("rms_norm", writes="out")
def rms_norm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    ops.rms_norm(input, weight, eps=epsilon, stepwise=not input.is_cpu, out=out)


@vllm("rms_norm", writes="input residual")
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    stepwise = not input.is_cpu
    ops.rms_norm(input, weight, eps=epsilon, residual=residual, stepwise=stepwise, out=input)


@vllm("rotary_embedding", writes="query key", note="Positions are checked, and -1 is padding")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    rotate(positions, query, key, head_size, cos_sin_cache, is_neox, stepwise=not query.is_cpu)


@vllm("rotary_embedding", writes="qkv", note="Any head size")
def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    position_ids: Tensor,
) -> None:
    counts = [num_heads_q, num_heads_k, num_heads_v]
    q, k, _ = view("qkv", qkv, len(qkv), sum(counts), head_dim).split_with_sizes(counts, 1)
    ops.rotary_embedding(
        position_ids,
        q,
        k,
        cos_sin_cache,
        neox=is_neox,
        q_weight=q_weight,
        k_weight=k_weight,
        eps=eps,
    )
