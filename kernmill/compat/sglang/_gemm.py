"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import per_row
from kernmill.compat._engine import sglang
from kernmill.compat._gemm import AS_IT_IS, REPACKED, product_like
from kernmill.compat._weights import packed
from kernmill.errors import ArgumentError

sglang(note=AS_IT_IS)(_gemm.convert_weight_packed)
sglang("linear")(_gemm.weight_packed_linear)


def _like(mat1: Tensor, mat2: Tensor, *_: object) -> Tensor:
    return product_like(mat1, len(mat2))


def _check_dtype(mat1: Tensor, out_dtype: torch.dtype) -> None:
    if out_dtype != mat1.dtype:
        raise ArgumentError(f"out_dtype: expected {mat1.dtype}, like mat1, got {out_dtype}")


@sglang("linear", note=REPACKED, fake=lambda x, w, *rest: product_like(x, len(w), rest[3]))
def int8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales1: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    out, weight = product_like(mat1, len(mat2), out_dtype), packed(_gemm.byte_weight, mat2, scales2)
    _gemm.scaled_mm(out, mat1, per_row("scales1", scales1, mat1), weight, bias)
    return out


@sglang("linear", note=REPACKED, fake=_like)
def int8_scaled_mm_with_quant(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    _check_dtype(mat1, out_dtype)
    return ops.linear(mat1, packed(_gemm.byte_weight, mat2, scales2), bias, act_quant="int8")


@sglang("linear", note=REPACKED, fake=_like)
def fp8_scaled_mm_cpu(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    block_size: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    _check_dtype(mat1, out_dtype)
    return ops.linear(mat1, packed(formats.from_fp8, mat2, scales2, block=(*block_size,)), bias)


@sglang(note="The packed forms are copies of AWQ's tensors.")
def convert_weight_packed_scale_zp(
    qweight: Tensor, qzeros: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    copy = _gemm.convert_weight_packed
    return copy(qweight), copy(qzeros), copy(scales)


@sglang(
    "linear",
    note=f"x has a scale for each token and weight group. {REPACKED}",
    fake=lambda x, w, *_: product_like(x, 8 * w.shape[1]),
)
def int4_scaled_mm_cpu(
    x: Tensor, w: Tensor, w_zeros: Tensor, w_scales: Tensor, bias: Tensor | None
) -> Tensor:
    return ops.linear(x, packed(formats.from_awq, w, w_zeros, w_scales), bias, act_quant="int8")


@sglang("_sigmoid_gate")
def fused_linear_sigmoid_mul(
    mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool, post_mul_mat: Tensor
) -> Tensor:
    return ops._sigmoid_gate(mat1, mat2, post_mul_mat, bias)
