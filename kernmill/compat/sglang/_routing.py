"""Routers. Their hidden states give upstream only a size and a dtype, and are not read."""

from torch import Tensor

from kernmill import ops
from kernmill.errors import UnsupportedError


def _check_unused(shared: int, factor: float | None, tokens: Tensor | None) -> None:
    if shared or factor not in (None, 1) or tokens is not None:
        raise UnsupportedError(
            "expected no fused shared experts, routed_scaling_factor or num_token_non_padded"
        )


def topk_softmax_cpu(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    return ops.topk_softmax(gating_output, topk, renormalize=renormalize)


def topk_sigmoid_cpu(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """topk may be above 1."""
    return ops.select_experts(gating_output, topk, scoring="sigmoid", renormalize=renormalize)


def grouped_topk_cpu(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    num_fused_shared_experts: int,
    routed_scaling_factor: float | None,
    num_token_non_padded: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As upstream, the last three must be 0, None or 1, and None."""
    _check_unused(num_fused_shared_experts, routed_scaling_factor, num_token_non_padded)
    return ops.select_experts(
        gating_output, topk, groups=num_expert_group, top_groups=topk_group, renormalize=renormalize
    )


def biased_grouped_topk_cpu(
    hidden_states: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    num_fused_shared_experts: int,
    routed_scaling_factor: float | None,
    num_token_non_padded: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As upstream, routed_scaling_factor is left for shared_expert_cpu to apply,
    num_fused_shared_experts must be 0, and num_token_non_padded None.
    """
    _check_unused(num_fused_shared_experts, None, num_token_non_padded)
    return ops.select_experts(
        gating_output,
        topk,
        scoring="sigmoid",
        bias=correction_bias,
        groups=num_expert_group,
        top_groups=topk_group,
        group_k=2,
        renormalize=renormalize,
    )
