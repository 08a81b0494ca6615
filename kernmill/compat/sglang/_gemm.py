"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import copy_of, per_row, torch_op
from kernmill.compat._encodings import awq_encoding, byte_weight
from kernmill.compat._gemm import like_linear, product_like
from kernmill.compat._weights import is_whole_tiles, laid_out, layout_on, packed_form, weight_of


@torch_op(fake=lambda x, w, *rest: product_like(x, len(w), rest[3]))
def int8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales1: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    """Slow unless the weight has been packed."""
    out, weight = product_like(mat1, len(mat2), out_dtype), byte_weight(mat2, scales2)
    _gemm.scaled_mm(out, mat1, per_row("scales1", scales1, mat1), weight, bias)
    return out


@torch_op(fake=like_linear)
def fp8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    """Slow unless the weight has been packed."""
    _gemm.check_dtype(mat1, out_dtype)
    return ops.linear(mat1, byte_weight(mat2, scales2, block_size), bias)


def convert_weight_packed_scale_zp(
    qweight: Tensor, qzeros: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """AWQ's tensors get the device's layout."""
    rank, layout = min(max(qweight.dim(), 2), 3), layout_on(qweight)
    kind, parts = awq_encoding(qweight, qzeros, scales, rank=rank)
    if not is_whole_tiles(kind, layout):
        return copy_of(qweight), copy_of(qzeros), copy_of(scales)
    made = {name: packed_form(kind, laid_out(kind, layout, name, parts[name])) for name in parts}
    return made["codes"], made["zeros"], made["scales"]


@torch_op(fake=lambda x, w, *_: product_like(x, len(w) if w.dim() == 3 else 8 * w.shape[1]))
def int4_scaled_mm_cpu(
    x: Tensor, w: Tensor, w_zeros: Tensor, w_scales: Tensor, bias: Tensor | None
) -> Tensor:
    """x has a scale for each token and weight group. Slow unless the weight has been packed."""
    return ops.linear(x, weight_of(*awq_encoding(w, w_zeros, w_scales)), bias, act_quant="int8")


def fused_linear_sigmoid_mul(
    mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool, post_mul_mat: Tensor
) -> Tensor:
    return ops._sigmoid_gate(mat1, mat2, post_mul_mat, bias)
