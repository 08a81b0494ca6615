"""Activations, norms and rotary embedding. They round where vLLM's kernels for the device do."""

from collections.abc import Callable

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, view
from kernmill.compat._rotary import rotate


def _plain(activation: str) -> Callable[..., None]:
    def apply(out: Out, input: Tensor) -> None:
        ops.activation(input, activation, out=out)

    return apply


def _gated(activation: str, gate: str = "first") -> Callable[..., None]:
    def apply(out: Out, input: Tensor) -> None:
        ops.gated_activation(input, activation, gate=gate, stepwise=True, out=out)

    return apply


gelu_new, gelu_fast, gelu_quick = _plain("gelu_new"), _plain("gelu_fast"), _plain("gelu_quick")
silu_and_mul, mul_and_silu = _gated("silu"), _gated("silu", gate="second")
gelu_and_mul, gelu_tanh_and_mul = _gated("gelu"), _gated("gelu_tanh")


def fatrelu_and_mul(out: Out, input: Tensor, threshold: float) -> None:
    ops.gated_activation(input, "relu", threshold=threshold, out=out)


def swigluoai_and_mul(out: Out, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    ops.gated_activation(input, "swigluoai", gate="even", alpha=alpha, limit=limit, out=out)


def rms_norm(out: Out, input: Tensor, weight: Tensor, epsilon: float) -> None:
    ops.rms_norm(input, weight, eps=epsilon, stepwise=not input.is_cpu, out=out)


def fused_add_rms_norm(input: Out, residual: Out, weight: Tensor, epsilon: float) -> None:
    stepwise = not input.is_cpu
    ops.rms_norm(input, weight, eps=epsilon, residual=residual, stepwise=stepwise, out=input)


def rotary_embedding(
    positions: Tensor,
    query: Out,
    key: Out | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Positions are checked, and -1 is padding."""
    rotate(positions, query, key, head_size, cos_sin_cache, is_neox, stepwise=not query.is_cpu)


def fused_qk_norm_rope(
    qkv: Out,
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
    """Any head size."""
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
