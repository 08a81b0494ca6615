"""Routers, and the sorts between them and the experts."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._engine import vllm
from kernmill.errors import ArgumentError

_router = vllm(
    "select_experts", writes="topk_weights topk_indices token_expert_indices", namespace="_moe_C"
)


def _signed(ids: Tensor) -> Tensor:
    return ids.view(torch.int32) if ids.dtype == torch.uint32 else ids


@_router
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
) -> None:
    results = topk_weights, _signed(topk_indices), token_expert_indices
    ops._route(gating_output, *results, scoring="softmax", renormalize=renormalize, bias=bias)


@_router
def topk_sigmoid(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None = None,
) -> None:
    results = topk_weights, _signed(topk_indices), token_expert_indices
    ops._route(gating_output, *results, scoring="sigmoid", renormalize=renormalize, bias=bias)


@vllm("select_experts", namespace="_moe_C")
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


@vllm("sum_experts", writes="output", namespace="_moe_C", note="Sums are f32.")
def moe_sum(input: Tensor, output: Tensor) -> None:
    ops.sum_experts(input, out=output)


@vllm(
    "_align_blocks",
    writes="sorted_token_ids experts_ids num_tokens_post_pad",
    namespace="_moe_C",
    note="An expert's rows keep their order. An id of -1 is dropped.",
)
def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None = None,
) -> None:
    results = sorted_token_ids, experts_ids, num_tokens_post_pad
    ops._align_blocks(_signed(topk_ids), num_experts, block_size, *results, maybe_expert_map)


@vllm(
    "_expert_problems",
    writes="expert_offsets problem_sizes1 problem_sizes2 input_permutation output_permutation"
    " blockscale_offsets",
    note="An expert's rows keep their order.",
)
def get_cutlass_moe_mm_data(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None = None,
) -> None:
    if len(problem_sizes1) != num_experts:
        raise ArgumentError(
            f"problem_sizes1: expected {num_experts} rows, got {len(problem_sizes1)}"
        )
    if n >= 2**30:
        raise ArgumentError(f"n: expected a size that fits int32 twice, got {n}")
    results = expert_offsets, problem_sizes1, problem_sizes2, input_permutation, output_permutation
    ops._expert_problems(topk_ids, *results, n, k, blockscale_offsets)
