"""What the engines' matrix products share."""

import math
from functools import cache

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compiler.specs.fp4 import unswizzled
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import short_name
from kernmill.runtime.weight import Weight

REPACKED = "The weight is repacked at its first use, and that copy is kept while it lives."
AS_IT_IS = "The packed form is a contiguous copy, so `is_vnni` changes nothing."
GGML_TYPES = {2: "Q4_0", 6: "Q5_0", 8: "Q8_0", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K"}
GGML_TYPES |= {39: "MXFP4"}


def convert_weight_packed(weight: Tensor) -> Tensor:
    if weight.dim() not in (2, 3):
        raise ArgumentError(f"weight: expected [N, K] or [E, N, K], got {list(weight.shape)}")
    return weight.clone(memory_format=torch.contiguous_format)


def weight_packed_linear(mat1: Tensor, mat2: Tensor, bias: Tensor | None, is_vnni: bool) -> Tensor:
    return ops.linear(mat1, mat2, bias)


def product_like(x: Tensor, n: int, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], n), dtype=dtype)


def byte_weight(weight: Tensor, scales: Tensor, *, asymmetric: bool = False) -> Weight:
    """int8 or fp8 [N, K], with one scale or N, for activations with a zero point or without."""
    if weight.dtype == torch.float8_e4m3fn:
        return formats.from_fp8(weight, scales.flatten())
    return formats.from_int8(weight, scales.flatten(), input_symmetric=not asymmetric)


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


@cache
def one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(1, dtype=torch.int32, device=device)


def ggml_type(number: int) -> str:
    if number not in GGML_TYPES:
        known = ", ".join(f"{key} ({name})" for key, name in GGML_TYPES.items())
        raise UnsupportedError(f"type: expected one of {known}, got {number}")
    return GGML_TYPES[number]


def ggml_weight(data: Tensor, *, type: int, shape: tuple[int, ...]) -> Weight:
    return formats.from_gguf(data, ggml_type(type), shape)


def scale_tiles(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    """Swizzled NVFP4 scales of a matrix or a stack, as a view [..., tiles of 128 rows, bytes]."""
    tiles, tile = -(-rows // 128), 128 * (-(-k // 64) * 4)
    size = math.prod(scales.shape[-2:]) * scales.element_size()
    if size != tiles * tile or not scales.is_contiguous() or k % 16:
        raise ArgumentError(
            f"{name}: expected {tiles * tile} contiguous bytes of scales for [{rows}, {k}], whose"
            f" rows are whole groups of 16, got {size}"
        )
    return scales.view(torch.float8_e4m3fn).view(*scales.shape[:-2], tiles, tile)


def fp4_weight(codes: Tensor, swizzled: Tensor, factors: Tensor | None = None) -> Weight:
    """uint8 [N, K/2] or [E, N, K/2], with swizzled scales and perhaps a factor for each matrix."""
    n, k = codes.shape[-2], 2 * codes.shape[-1]
    scales = unswizzled(scale_tiles("B_sf", swizzled, n, k))[..., :n, : k // 16]
    return formats.from_nvfp4(codes, scales, weight_scale_2=1.0 if factors is None else factors)
