"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import per_row
from kernmill.compat._encodings import awq_encoding, byte_weight, convert_weight_packed, packed_awq
from kernmill.compat._engine import sglang
from kernmill.compat._gemm import like_linear, product_like
from kernmill.compat._weights import IF_PACKED, weight_of

sglang("_repack", note=_gemm.PACKING)(convert_weight_packed)
sglang("linear")(_gemm.weight_packed_linear)
sglang("linear", note=IF_PACKED, fake=like_linear)(_gemm.int8_scaled_mm_with_quant)


@sglang("linear", note=IF_PACKED, fake=lambda x, w, *rest: product_like(x, len(w), rest[3]))
def int8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales1: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    out, weight = product_like(mat1, len(mat2), out_dtype), byte_weight(mat2, scales2)
    _gemm.scaled_mm(out, mat1, per_row("scales1", scales1, mat1), weight, bias)
    return out


@sglang("linear", note=IF_PACKED, fake=like_linear)
def fp8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    _gemm.check_dtype(mat1, out_dtype)
    return ops.linear(mat1, byte_weight(mat2, scales2, block_size), bias)


@sglang("_repack", note="AWQ's tensors [get the device's layout](#weights).")
def convert_weight_packed_scale_zp(
    qweight: Tensor, qzeros: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return packed_awq(qweight, qzeros, scales)


@sglang(
    "linear",
    note=f"x has a scale for each token and weight group. {IF_PACKED}",
    fake=lambda x, w, *_: product_like(x, len(w) if w.dim() == 3 else 8 * w.shape[1]),
)
def int4_scaled_mm_cpu(
    x: Tensor, w: Tensor, w_zeros: Tensor, w_scales: Tensor, bias: Tensor | None
) -> Tensor:
    return ops.linear(x, weight_of(*awq_encoding(w, w_zeros, w_scales)), bias, act_quant="int8")


@sglang("_sigmoid_gate")
def fused_linear_sigmoid_mul(
    mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool, post_mul_mat: Tensor
) -> Tensor:
    return ops._sigmoid_gate(mat1, mat2, post_mul_mat, bias)
