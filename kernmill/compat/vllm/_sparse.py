"""CUTLASS's products with 2:4 weights."""

from typing import Any

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import Out, per_row, torch_op
from kernmill.compat._encodings import row_scales
from kernmill.compat._weights import (
    Stored,
    from_packed,
    is_whole_tiles,
    layout_on,
    packed_form,
    weight_of,
)
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import WeightType, short_name
from kernmill.runtime.weight import Weight, pack
from kernmill.runtime.weights import layouts


def _type(dtype: torch.dtype, n: int, k: int) -> WeightType:
    element = short_name(dtype).replace("i8", "int8")
    return WeightType(element, (int(n), int(k)), scale="f32", sparse=True)


def _compressed_like(a: Tensor) -> list[Tensor]:
    kind, layout = _type(a.dtype, *a.shape), layout_on(a)
    (n, k), whole = kind.shape, is_whole_tiles(kind, layout)
    made = {"codes": a.new_empty(n, k // 2), "positions": a.new_empty(n, k // 8, dtype=torch.uint8)}
    types: dict[str, Any] = layouts.buffer_types(kind, layout)
    return [t.view(n, -1, types[part].shape[2]) if whole else t for part, t in made.items()]


@torch_op(fake=_compressed_like)
def cutlass_sparse_compress(a: Tensor) -> list[Tensor]:
    """Both results get the device's layout. Where they cannot, `meta` has each kept value's place
    among its four, in 2 bits, in the values' order.
    """
    if a.dim() != 2 or a.shape[1] % 8:
        raise ArgumentError(f"a: expected [N, K], with K a multiple of 8, got {list(a.shape)}")
    weight, kind = formats.from_sparse(a), _type(a.dtype, *a.shape)
    if is_whole_tiles(kind, layout := layout_on(a)):
        codes, _, positions = pack(weight, layout).buffers
        return [packed_form(kind, codes.view(a.dtype)), packed_form(kind, positions)]
    codes, _, positions = weight.buffers
    signed = codes[0] ^ 0x80 if a.dtype == torch.int8 else codes[0]  # A weight's are offset.
    return [signed.view(a.dtype), positions[0]]


def _weight(kept: Tensor, meta: Tensor, scales: Tensor) -> Weight:
    kind = _type(kept.dtype, len(kept), 2 * kept.shape[1:].numel())
    if kept.dim() == 3:
        codes = from_packed("bt_nzs", kind, "codes", kept)
        positions = from_packed("bt_meta", kind, "positions", meta)
    else:
        codes, positions = Stored(kept), Stored(meta)
    factors = row_scales(kind.shape, scales)
    return weight_of(kind, {"codes": codes, "scales": factors, "positions": positions})


def cutlass_scaled_sparse_mm(
    out: Out,
    a: Tensor,
    bt_nzs: Tensor,
    bt_meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    """Slow unless the weight has been packed."""
    weight, scales = _weight(bt_nzs, bt_meta, b_scales), per_row("a_scales", a_scales, a)
    if a.element_size() == 1:
        _gemm.scaled_mm(out, a, scales, weight, bias)
    else:
        ops._row_scaled_linear(a, scales, weight, bias, out_dtype=short_name(out.dtype), out=out)
