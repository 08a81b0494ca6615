"""MLA's projections, with the keys' up-projection absorbed into the queries."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernmill import ops
from kernmill._jit.decorator import jit
from kernmill.compat._arguments import torch_op, with_axes
from kernmill.compat._experts import ACT_QUANT, method_of, weight_for
from kernmill.errors import ArgumentError
from kernmill.runtime.weight import Weight


@jit(dynamic={"x": {0: "tokens"}, "positions": {0: "tokens"}, "angles": {0: "most_positions"}})
def _project(
    x: Tensor,
    positions: Tensor,
    angles: Tensor,
    weights: list[Tensor | Weight],
    w_kc: Tensor,
    q_norm: Tensor,
    kv_norm: Tensor,
    eps: float,
    act_quant: str | None,
) -> tuple[Tensor, Tensor]:
    """`weights` are the down-projections, fused or apart, and then the queries' up-projection."""
    (heads, latent, plain), rank = w_kc.shape, q_norm.shape[0]
    low = [ops.linear(x, weight, act_quant=act_quant) for weight in weights[:-1]]
    low_q, low_kv = low if len(low) == 2 else (low[0][:, :rank], low[0][:, rank:])
    up = ops.linear(ops.rms_norm(low_q, q_norm, eps=eps), weights[-1], act_quant=act_quant)
    up = up.unflatten(1, (heads, -1))

    q, k = (x.new_empty(x.shape[0], count, low_kv.shape[1]) for count in (heads, 1))
    ops.batched_linear(up[..., :plain].transpose(0, 1), w_kc, out=q[..., :latent].transpose(0, 1))
    ops.rms_norm(low_kv[:, :latent], kv_norm, eps=eps, out=k[:, 0, :latent])
    q[..., latent:], k[:, 0, latent:] = up[..., plain:], low_kv[:, latent:]
    ops.rotary_embedding(positions, q[..., latent:], k[..., latent:], angles, neox=False)
    return q, k


def _run(
    x: Tensor,
    positions: Tensor,
    angles: Tensor,
    weights: list[tuple[Tensor, Tensor | None]],
    w_kc: Tensor,
    norms: tuple[Tensor, Tensor],
    eps: float,
    method: int,
    block_size: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    heads, latent, plain = with_axes("w_kc", w_kc, "heads", "latent", "size").shape
    rotary = with_axes("cos_sin_cache", angles, "positions", "size").shape[1]
    rows = [sum(len(weight) for weight, _ in weights[:-1]), len(weights[-1][0])]
    if rows != (due := [len(norms[0]) + latent + rotary, heads * (plain + rotary)]):
        raise ArgumentError(f"expected {due} rows in the down- and up-projections, got {rows}")
    ready = [weight_for(method, *weight, block_size=block_size) for weight in weights]
    with_axes("hidden_states", x, "tokens", "hidden")
    q, k = _project(x, positions, angles, ready, w_kc, *norms, float(eps), ACT_QUANT[method])
    return q, k, k[..., :latent]


def _tracing(w_kc: int, cos_sin_cache: int) -> dict[str, Any]:
    """The shapes of q and k, and v as a view of k, given those arguments' places."""

    def fake(*args: Any) -> tuple[Tensor, ...]:
        x, (heads, latent, _) = args[0], args[w_kc].shape
        size = latent + args[cos_sin_cache].shape[1]
        return tuple(x.new_empty(x.shape[0], count, size) for count in (heads, 1))

    return {"fake": fake, "view": lambda results, args: results[1][..., : args[w_kc].shape[1]]}


@torch_op(**_tracing(4, 8))
def qkv_proj_with_rope(
    hidden_states: Tensor,
    q_a_proj_weight: Tensor,
    q_b_proj_weight: Tensor,
    kv_a_proj_weight: Tensor,
    w_kc: Tensor,
    q_a_layernorm_weight: Tensor,
    kv_a_layernorm_weight: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    eps: float,
    use_int8_w8a8: bool,
    use_fp8_w8a16: bool,
    q_a_proj_scale: Tensor | None,
    q_b_proj_scale: Tensor | None,
    kv_a_proj_scale: Tensor | None,
    is_vnni: bool,
    block_size: Sequence[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One compiled function. Slow unless the weight has been packed."""
    weights = [
        (q_a_proj_weight, q_a_proj_scale),
        (kv_a_proj_weight, kv_a_proj_scale),
        (q_b_proj_weight, q_b_proj_scale),
    ]
    norms = q_a_layernorm_weight, kv_a_layernorm_weight
    kind = method_of(use_int8_w8a8, use_fp8_w8a16), block_size
    return _run(hidden_states, positions, cos_sin_cache, weights, w_kc, norms, eps, *kind)


@torch_op(**_tracing(3, 7))
def qkv_proj_with_rope_fused_weight(
    hidden_states: Tensor,
    qkv_a_proj_weight: Tensor,
    q_b_proj_weight: Tensor,
    w_kc: Tensor,
    q_a_layernorm_weight: Tensor,
    kv_a_layernorm_weight: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    eps: float,
    use_int8_w8a8: bool,
    use_fp8_w8a16: bool,
    qkv_a_proj_scale: Tensor | None,
    q_b_proj_scale: Tensor | None,
    is_vnni: bool,
    block_size: Sequence[int] | None,
    q_lora_rank: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """One compiled function. Slow unless the weight has been packed."""
    norms = q_a_layernorm_weight, kv_a_layernorm_weight
    sizes = [q_lora_rank, kv_lora_rank, qk_rope_head_dim]
    if sizes != (due := [tensor.shape[-1] for tensor in (*norms, cos_sin_cache)]):
        raise ArgumentError(f"expected ranks and a rotary size of {due}, got {sizes}")
    weights = [(qkv_a_proj_weight, qkv_a_proj_scale), (q_b_proj_weight, q_b_proj_scale)]
    kind = method_of(use_int8_w8a8, use_fp8_w8a16), block_size
    return _run(hidden_states, positions, cos_sin_cache, weights, w_kc, norms, eps, *kind)
