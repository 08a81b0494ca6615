"""Routers, and the sorts between them and the experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out
from kernmill.errors import ArgumentError


def _signed(ids: Tensor) -> Tensor:
    return ids.view(torch.int32) if ids.dtype == torch.uint32 else ids


def _router(scoring: str) -> Callable[..., None]:
    def route(
        topk_weights: Out,
        topk_indices: Out,
        token_expert_indices: Out,
        gating_output: Tensor,
        renormalize: bool,
        bias: Tensor | None = None,
    ) -> None:
        results = topk_weights, _signed(topk_indices), token_expert_indices
        ops._route(gating_output, *results, scoring=scoring, renormalize=renormalize, bias=bias)

    return route


topk_softmax, topk_sigmoid = _router("softmax"), _router("sigmoid")


def grouped_topk(
    scores: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int,
) -> tuple[Tensor, Tensor]:
    if scoring_func not in (0, 1):
        raise ArgumentError(f"scoring_func: expected 0 or 1, got {scoring_func}")
    return ops.select_experts(
        scores,
        topk,
        scoring="sigmoid" if scoring_func else None,
        bias=bias,
        groups=n_group,
        top_groups=topk_group,
        group_k=2,
        renormalize=renormalize,
        scale=routed_scaling_factor,
    )


def moe_sum(input: Tensor, output: Out) -> None:
    """Sums are f32."""
    ops.sum_experts(input, out=output)


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Out,
    experts_ids: Out,
    num_tokens_post_pad: Out,
    maybe_expert_map: Tensor | None = None,
) -> None:
    """An expert's rows keep their order. An id of -1 is dropped."""
    results = sorted_token_ids, experts_ids, num_tokens_post_pad
    ops._align_blocks(_signed(topk_ids), num_experts, block_size, *results, maybe_expert_map)


def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    expert_offsets: Out,
    problem_sizes1: Out,
    problem_sizes2: Out,
    input_permutation: Out,
    output_permutation: Out,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Out | None = None,
) -> None:
    """An expert's rows keep their order."""
    if len(problem_sizes1) != num_experts:
        raise ArgumentError(
            f"problem_sizes1: expected {num_experts} rows, got {len(problem_sizes1)}"
        )
    if n >= 2**30:
        raise ArgumentError(f"n: expected a size that fits int32 twice, got {n}")
    results = expert_offsets, problem_sizes1, problem_sizes2, input_permutation, output_permutation
    ops._expert_problems(topk_ids, *results, n, k, blockscale_offsets)
