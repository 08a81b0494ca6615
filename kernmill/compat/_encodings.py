"""The encodings of quantized weights that both engines have, raw or after a packing step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernmill.compat._arguments import copy_of
from kernmill.compat._weights import (
    Stored,
    from_packed,
    is_whole_tiles,
    laid_out,
    layout_on,
    packed_form,
    weight_of,
)
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import WeightType, short_name
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.ggml import BLOCKS
from kernmill.runtime.weights.layouts import PANEL

Encoding = tuple[WeightType, dict[str, Stored]]

_BYTES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
_GGML_TYPES = {block.number: name for name, block in BLOCKS.items()}


def _is_packed(name: str, codes: Tensor, rank: int) -> bool:
    if codes.dim() not in (rank, rank + 1):
        raise ArgumentError(
            f"{name}: expected {rank} axes, or what the packing step gave, got {list(codes.shape)}"
        )
    return codes.dim() > rank


def group_of(k: int, groups: int) -> int | None:
    if groups < 1 or k % groups:
        raise ArgumentError(f"scales: expected a count of groups that divides {k}, got {groups}")
    return k // groups if groups > 1 else None


def row_scales(shape: Sequence[int], scales: Tensor) -> Stored:
    """One for all, for each expert, or for each row."""
    *experts, n, _ = shape
    count = experts[0] if experts else 1
    if scales.numel() == count * n:
        return Stored(scales.reshape(*experts, 1, n), "columns")
    if scales.numel() not in (1, count):
        wanted = " or ".join(map(str, dict.fromkeys((1, count, count * n))))
        raise ArgumentError(f"scales: expected {wanted} values, got {list(scales.shape)}")
    each = scales.reshape(*[-1] * len(experts), 1, 1).expand(*experts, 1, 1)
    return Stored(each, options={"height": n})


def byte_encoding(
    codes: Tensor, scales: Tensor, block: Sequence[int] | None = None, *, rank: int = 2
) -> Encoding:
    """int8 or fp8 [..., N, K], with `row_scales` or one for each block of (rows, columns)."""
    if codes.dtype not in _BYTES:
        raise ArgumentError(f"weight: expected dtype i8 or fp8, got {short_name(codes.dtype)}")
    is_packed = _is_packed("weight", codes, rank)
    shape, group = (*codes.shape[: rank - 1], codes.shape[rank - 1 :].numel()), None
    if block is None and scales.numel() == math.prod(shape[:-1]) and shape[-2] % PANEL == 0:
        factors = Stored(scales, layout_on(scales))  # Every layout has them in the rows' order.
    elif block is None:
        factors = row_scales(shape, scales)
    elif [type(size) is int and size > 0 for size in block] == [True] * 2:
        group, height = block[1] if block[1] < shape[-1] else None, {"height": block[0]}
        by_rows = scales.stride(-1) == 1
        factors = (
            Stored(scales, "rows", height) if by_rows else Stored(scales.mT, "columns", height)
        )
    else:
        raise ArgumentError(f"block_size: expected two positive sizes, got {block!r}")
    kind = WeightType(_BYTES[codes.dtype], shape, group, scale=short_name(scales.dtype))
    stored = from_packed("weight", kind, "codes", codes) if is_packed else Stored(codes)
    return kind, {"codes": stored, "scales": factors}


def byte_weight(
    codes: Tensor, scales: Tensor, block: Sequence[int] | None = None, *, rank: int = 2
) -> Weight:
    return weight_of(*byte_encoding(codes, scales, block, rank=rank))


def convert_weight_packed(weight: Tensor) -> Tensor:
    """int8 and fp8 get the device's layout. Floats are copied as they are."""
    if weight.dim() < 2:
        raise ArgumentError(f"weight: expected [N, K] or [E, N, K], got {list(weight.shape)}")
    if weight.dtype in _BYTES:
        kind = WeightType(_BYTES[weight.dtype], tuple(map(int, weight.shape)))
        if is_whole_tiles(kind, layout := layout_on(weight)):
            codes = laid_out(kind, layout, "codes", Stored(weight))
            return packed_form(kind, codes).view(weight.dtype)
    return copy_of(weight)


def awq_encoding(codes: Tensor, zeros: Tensor, scales: Tensor, *, rank: int = 2) -> Encoding:
    """AWQ's [..., K, N/8], [..., groups, N/8] and [..., groups, N], or their packed forms."""
    named = {"codes": codes, "scales": scales, "zeros": zeros}
    if is_packed := _is_packed("qweight", codes, rank):
        shape, groups = (*codes.shape[:-2], 2 * codes.shape[-2:].numel()), scales.shape[-1]
    else:
        shape, groups = (*codes.shape[:-2], 8 * codes.shape[-1], codes.shape[-2]), scales.shape[-2]
    *_, k = sizes = tuple(map(int, shape))
    group, dtype = group_of(k, int(groups)), short_name(scales.dtype)
    kind = WeightType("int4", sizes, group, symmetric=False, scale=dtype)
    if is_packed:
        return kind, {part: from_packed(part, kind, part, data) for part, data in named.items()}
    return kind, {p: Stored(t, "columns" if p == "scales" else "awq") for p, t in named.items()}


def ggml_type(number: int) -> str:
    if number not in _GGML_TYPES:
        known = ", ".join(f"{key} ({name})" for key, name in _GGML_TYPES.items())
        raise UnsupportedError(f"type: expected one of {known}, got {number}")
    return _GGML_TYPES[number]


def ggml_rows(data: Tensor, name: str, *shape: int) -> Tensor:
    """The bytes of a GGUF tensor, with a row for each of its own."""
    block = BLOCKS[name]
    sizes = torch.Size((*shape[:-1], shape[-1] // block.values * block.size))
    if shape[-1] % block.values or data.numel() != sizes.numel():
        raise ArgumentError(
            f"W: expected the whole blocks of {name} {list(shape)}, got {data.numel()} bytes"
        )
    return data.reshape(sizes)


def ggml_encoding(data: Tensor, number: int, *shape: int) -> Encoding:
    name = ggml_type(number)
    kind = BLOCKS[name].type(*shape)
    return kind, dict.fromkeys(kind.parts, Stored(ggml_rows(data, name, *shape), name))


def scale_tiles(name: str, scales: Tensor, rows: int, k: int) -> Tensor:
    """Swizzled NVFP4 scales of a matrix or a stack, as a view [..., tiles of 128 rows, bytes]."""
    tiles, tile = -(-rows // 128), 128 * (-(-k // 64) * 4)
    size = scales.shape[-2:].numel() * scales.element_size()
    if size != tiles * tile or not scales.is_contiguous() or k % 16:
        raise ArgumentError(
            f"{name}: expected {tiles * tile} contiguous bytes of scales for [{rows}, {k}], whose"
            f" rows are whole groups of 16, got {size}"
        )
    return scales.view(torch.float8_e4m3fn).view(*scales.shape[:-2], tiles, tile)


def fp4_encoding(codes: Tensor, swizzled: Tensor, factors: Tensor) -> Encoding:
    """uint8 [..., N, K/2], with swizzled scales and a factor for each matrix."""
    *_, n, k = shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    return WeightType("nvfp4", shape), {
        "codes": Stored(codes),
        "scales": Stored(scale_tiles("B_sf", swizzled, n, k), "swizzled"),
        "row_scales": row_scales(shape, factors),
    }
