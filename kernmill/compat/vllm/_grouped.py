"""Products in which each row meets an expert's weight."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, per_row, torch_op, view, with_axes
from kernmill.compat._encodings import (
    byte_encoding,
    fp4_encoding,
    ggml_encoding,
    ggml_rows,
    ggml_type,
)
from kernmill.compat._weights import FEW_ROWS, weight_of
from kernmill.errors import ArgumentError


def cutlass_moe_mm(
    out: Out,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    expert_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    c_strides: Tensor,
    per_act_token: bool,
    per_out_ch: bool,
) -> None:
    """Strides are the tensors' own. A problem's first two sizes may be swapped. Slow, since it
    repacks at each call.
    """
    if b.dim() == 3 and b.stride(1) == 1 != b.stride(2):
        b = b.mT  # Its sizes are those of the product's right side.
    for name, scales, due in (
        ("a_scales", a_scales, len(a) if per_act_token else 1),
        ("b_scales", b_scales, len(b) * (b.shape[1] if per_out_ch else 1)),
    ):
        if scales.numel() != due:
            raise ArgumentError(f"{name}: expected {due} values, got {list(scales.shape)}")
    weight = weight_of(*byte_encoding(b, b_scales, rank=3), sizes=problem_sizes)
    scales = per_row("a_scales", a_scales, a)
    ops._ranged_linear(out, a, weight, expert_offsets[: len(b)], problem_sizes, scales)


def shuffle_rows(input: Tensor, dst2src_map: Tensor, output: Out) -> None:
    """An index of -1 gives zeros."""
    due = (*with_axes("dst2src_map", dst2src_map, "rows").shape, *input.shape[1:])
    if (output.dtype, output.shape) != (input.dtype, due):
        raise ArgumentError(
            f"output: expected {input.dtype} {list(due)}, got {output.dtype} {list(output.shape)}"
        )
    width = input.shape[1:].numel() * input.itemsize
    rows, out = (view("rows", t.view(torch.uint8), len(t), width) for t in (input, output))
    ops._select_rows(rows, dst2src_map, out=out)


def cutlass_fp4_group_mm(
    output: Out,
    a: Tensor,
    b: Tensor,
    a_blockscale: Tensor,
    b_blockscales: Tensor,
    alphas: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    sf_offsets: Tensor,
) -> None:
    """a is widened, which is exact. Slow, since it repacks at each call."""
    weight = weight_of(*fp4_encoding(b, b_blockscales, alphas), sizes=problem_sizes)
    x, ranges = output.new_empty(len(a), 2 * a.shape[-1]), (expert_offsets[: len(b)], problem_sizes)
    ops._widen_ranges(a, a_blockscale.view(torch.uint8), *ranges, sf_offsets[: len(b)], x)
    ops._ranged_linear(output, x, weight, *ranges)


def _ggml_product(X: Tensor, W: Tensor, ids: Tensor, type: int, row: int) -> Tensor:
    name, shape = ggml_type(type), (len(W), row, X.shape[-1])
    if ids.numel() <= FEW_ROWS * len(W):
        return ops._gguf_gemv(X, ggml_rows(W, name, *shape), ids, type=name).flatten(0, 1)
    weight = weight_of(*ggml_encoding(W, type, *shape), ids=ids)
    return ops.grouped_linear(X, weight, ids, act_quant="int8").flatten(0, 1)


@torch_op(
    fake=lambda X, W, rows, ids, total, type, row, top_k, tokens: X.new_empty(tokens * top_k, row)
)
def ggml_moe_a8(
    X: Tensor,
    W: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    type: int,
    row: int,
    top_k: int,
    tokens: int,
) -> Tensor:
    """Blocks have 4 rows, and a row that is not listed gives zeros. Slow above 4 rows, where it
    repacks at each call. That counts the mean for an expert. X is then rounded to int8.
    """
    ids, block = sorted_token_ids.new_empty(tokens, top_k), ggml_moe_get_block_size(type)
    ops._ids_of_blocks(sorted_token_ids, expert_ids, num_tokens_post_padded, ids.view(-1), block)
    return _ggml_product(X, W, ids, type, row)


@torch_op(fake=lambda X, W, ids, top_k, type, row, tokens: X.new_empty(tokens * top_k, row))
def ggml_moe_a8_vec(
    X: Tensor, W: Tensor, topk_ids: Tensor, top_k: int, type: int, row: int, tokens: int
) -> Tensor:
    """An id of -1 gives zeros. Slow above 4 rows, where it repacks at each call. That counts the
    mean for an expert. X is then rounded to int8.
    """
    if topk_ids.numel() != tokens * top_k:
        raise ArgumentError(f"topk_ids: expected {tokens * top_k} ids, got {topk_ids.numel()}")
    return _ggml_product(X, W, topk_ids.reshape(tokens, top_k), type, row)


def ggml_moe_get_block_size(type: int) -> int:
    """4 for every type, as upstream's CUDA build has it."""
    ggml_type(type)
    return 4
