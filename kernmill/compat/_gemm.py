"""What the engines' matrix products share."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import torch_op
from kernmill.compat._encodings import byte_weight
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import short_name
from kernmill.runtime.weight import Weight


def product_like(x: Tensor, n: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], n), dtype=dtype)


def like_linear(mat1: Tensor, mat2: Tensor, *_: object) -> Tensor:
    return product_like(mat1, len(mat2))


def weight_packed_linear(mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool) -> Tensor:
    return ops.linear(mat1, mat2, bias)


@torch_op(fake=like_linear)
def int8_scaled_mm_with_quant(
    mat1: Tensor,
    mat2: Tensor,
    scales2: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_vnni: bool,
) -> Tensor:
    """Slow unless the weight has been packed."""
    check_dtype(mat1, out_dtype)
    return ops.linear(mat1, byte_weight(mat2, scales2), bias, act_quant="int8")


def check_dtype(mat1: Tensor, out_dtype: torch.dtype) -> None:
    if out_dtype != mat1.dtype:
        raise ArgumentError(f"out_dtype: expected {mat1.dtype}, like mat1, got {out_dtype}")


def scaled_mm(
    out: Tensor,
    x: Tensor,
    scales: Tensor,
    weight: Weight,
    bias: Tensor | None,
    zeros: Tensor | None = None,
) -> None:
    """`scales` are [rows, groups], and `zeros` [rows, 1]."""
    dtype = short_name(out.dtype)
    ops._scaled_linear(x, scales[..., None], weight, bias, zeros, out_dtype=dtype, out=out)
