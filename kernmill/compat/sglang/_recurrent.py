"""Causal convolution and the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, copy_of
from kernmill.compat._recurrent import check_padding, resuming
from kernmill.errors import ArgumentError, UnsupportedError


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor | None, **options: Any
) -> Tensor:
    """SGLang's pool of states has stride 1 along the channels."""
    if states is not None and states.dim() == 3 and states.stride(1) == 1 != states.stride(2):
        return ops._conv_transposed_states(x, weight, bias, states.mT, **options)
    return ops.causal_conv1d(x, weight, bias, states, **options)


def causal_conv1d_weight_pack(weight: Tensor) -> Tensor:
    """The kernel reads the weight as it lies, so this is a copy."""
    return copy_of(weight)


def causal_conv1d_fwd_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Out | None,
    query_start_loc: Tensor | None,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    silu_activation: bool,
    pad_slot_id: int,
    is_vnni: bool,
) -> Tensor:
    """pad_slot_id must be -1. A padding sequence gives zeros, and touches no state."""
    check_padding(pad_slot_id)
    rows = x.mT if query_start_loc is None else x.mT[None]
    if conv_states is not None:
        has_initial_state = resuming(has_initial_state, rows, query_start_loc)
    y = _convolve(
        *(rows, weight, bias, conv_states),
        activation="silu" if silu_activation else None,
        query_start=query_start_loc,
        slots=cache_indices,
        has_state=has_initial_state,
    )
    return y.mT if query_start_loc is None else y[0].mT


def causal_conv1d_update_cpu(
    x: Tensor,
    conv_states: Out,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    pad_slot_id: int,
    is_vnni: bool,
) -> Tensor:
    """pad_slot_id must be -1. A padding sequence gives zeros, and touches no state. cache_seqlens
    must be None.
    """
    check_padding(pad_slot_id)
    if cache_seqlens is not None:
        raise UnsupportedError("cache_seqlens: expected None")
    return _convolve(
        *(x[:, None], weight, bias, conv_states),
        activation="silu" if silu_activation else None,
        slots=conv_state_indices,
    )[:, 0]


def chunk_gated_delta_rule_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    output_final_state: bool,
    cu_seqlens: Tensor,
    head_first: bool,
    use_qk_l2norm_in_kernel: bool,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """The final state is always returned, as a new tensor."""
    if head_first:
        raise UnsupportedError("head_first: expected False")
    states = copy_of(initial_state)
    out = ops.gated_delta_rule(
        *(query, key, value, g, beta, states),
        normalize=use_qk_l2norm_in_kernel,
        eps=eps,
        query_start=cu_seqlens,
    )
    return out, states


def fused_gdn_gating_cpu(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """g is f32, and beta has b's dtype."""
    g, beta = a.new_empty(1, *a.shape, dtype=torch.float32), b.new_empty(1, *b.shape)
    ops._delta_gates(a, b, A_log, dt_bias, g[0], beta[0])
    return g, beta


def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Out,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
) -> Tensor:
    """The result is [1, batch, heads, D], like v. cu_seqlens may give a sequence more tokens."""
    g, beta = (a.new_empty(1, *a.shape, dtype=torch.float32) for _ in range(2))
    ops._delta_gates(
        a, b, A_log, dt_bias, g[0], beta[0], sharpness=softplus_beta, threshold=softplus_threshold
    )
    return ops.gated_delta_rule(
        *(q, k, v, g, beta, initial_state_source),
        normalize=use_qk_l2norm_in_kernel,
        eps=1e-5,
        query_start=cu_seqlens,
        slots=initial_state_indices,
    )


def fused_qkvzba_split_reshape_cat_cpu(
    mixed_qkvz: Tensor,
    mixed_ba: Tensor,
    num_heads_qk: int,
    num_heads_v: int,
    head_qk: int,
    head_v: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    due = 2 * (num_heads_qk * head_qk + num_heads_v * head_v), 2 * num_heads_v
    found = *mixed_qkvz.shape[1:], *mixed_ba.shape[1:]
    if found != due or num_heads_qk < 1 or num_heads_v % num_heads_qk:
        raise ArgumentError(
            f"expected rows of {due} elements, and value heads"
            f" that are a multiple of {num_heads_qk}, got {found} and {num_heads_v}"
        )
    by_head = (t.unflatten(1, (num_heads_qk, -1)) for t in (mixed_qkvz, mixed_ba))
    return ops._split_projections(*by_head, head_qk)
