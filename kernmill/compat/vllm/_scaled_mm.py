"""CUTLASS's products of quantized activations and weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compat import _gemm
from kernmill.compat._arguments import per_row, with_axes
from kernmill.compat._engine import vllm
from kernmill.compat._gemm import REPACKED
from kernmill.compat._weights import packed
from kernmill.errors import ArgumentError
from kernmill.runtime import layouts
from kernmill.runtime.dtypes import WeightType, short_name
from kernmill.runtime.weight import Weight, restore
from kernmill.targets import TARGETS


def _weight(b: Tensor, scales: Tensor, *, blocks: bool) -> Weight:
    rows = with_axes("b", b, "K", "N").T
    if blocks:
        return formats.from_fp8(rows, scales.T, block=(128, 128))
    return _gemm.byte_weight(rows, scales)


@vllm("linear", writes="out", note=REPACKED)
def cutlass_scaled_mm(
    out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
) -> None:
    in_blocks = a_scales.dim() == b_scales.dim() == 2 and b_scales.numel() not in (1, b.shape[-1])
    in_blocks |= a_scales.shape == (len(a), groups := -(-a.shape[-1] // 128)) and groups > 1
    scales = a_scales if in_blocks else per_row("a_scales", a_scales, a)
    _gemm.scaled_mm(out, a, scales, packed(_weight, b, b_scales, blocks=in_blocks), bias)


def _adjusted_weight(b: Tensor, scales: Tensor, azp_adj: Tensor) -> Weight:
    """The caller's column sums, which may include a zero point, take the place of the weight's."""
    rows = with_axes("b", b, "K", "N").T
    weight = formats.from_int8(rows, scales.flatten(), input_symmetric=False)
    if azp_adj.numel() != b.shape[1] or azp_adj.dtype != torch.int32:
        raise ArgumentError(
            f"azp_adj: expected {b.shape[1]} of int32, got {azp_adj.numel()} of {azp_adj.dtype}"
        )
    weight.buffers[-1].view(-1).copy_(azp_adj.flatten().double() * scales.flatten())
    _gemm.one(b.device)  # It must exist before a graph is captured.
    return weight


@vllm("linear", writes="out", note=REPACKED)
def cutlass_scaled_mm_azp(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    azp_adj: Tensor,
    azp: Tensor | None,
    bias: Tensor | None,
) -> None:
    weight = packed(_adjusted_weight, b, b_scales, azp_adj)
    zeros = per_row("azp", _gemm.one(a.device) if azp is None else azp, a)
    _gemm.scaled_mm(out, a, per_row("a_scales", a_scales, a), weight, bias, zeros)


@vllm("linear", writes="D", note=f"Needs no FP4 units. {REPACKED}")
def cutlass_scaled_fp4_mm(
    D: Tensor, A: Tensor, B: Tensor, A_sf: Tensor, B_sf: Tensor, alpha: Tensor
) -> None:
    scales = _gemm.scale_tiles("A_sf", A_sf, len(A), 2 * A.shape[-1]).view(torch.uint8)
    weight = packed(_gemm.fp4_weight, B, B_sf)
    ops._fp4_linear(A, scales, weight, alpha.view(-1), out_dtype=short_name(D.dtype), out=D)


def _compressed_like(a: Tensor) -> list[Tensor]:
    n, k = a.shape
    return [a.new_empty(n, k // 2), a.new_empty(n, k // 8, dtype=torch.uint8)]


@vllm(
    "formats.from_sparse",
    note="`meta` has each kept value's place among its four, in 2 bits, in the values' order.",
    fake=_compressed_like,
)
def cutlass_sparse_compress(a: Tensor) -> list[Tensor]:
    if a.dim() != 2 or a.shape[1] % 8:
        raise ArgumentError(f"a: expected [N, K], with K a multiple of 8, got {list(a.shape)}")
    codes, _, positions = formats.from_sparse(a).buffers
    return [_recoded(codes[0], a.dtype).view(a.dtype), positions[0]]


def _recoded(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight's integers are offset by 128."""
    return codes ^ 0x80 if dtype == torch.int8 else codes.clone()


def _sparse_weight(kept: Tensor, meta: Tensor, scales: Tensor) -> Weight:
    if kept.dim() != 2 or meta.shape != (len(kept), kept.shape[1] / 4) or meta.dtype != torch.uint8:
        raise ArgumentError(
            "bt_meta: expected uint8 [N, K/8] for bt_nzs [N, K/2], as cutlass_sparse_compress gives"
            f" them, got {list(meta.shape)} for {list(kept.shape)}"
        )
    element = short_name(kept.dtype).replace("i8", "int8")
    kind = WeightType(element, (len(kept), 2 * kept.shape[1]), scale="f32", sparse=True)
    codes = _recoded(kept.contiguous().view(torch.uint8), kept.dtype)
    buffers = [codes, per_row("b_scales", scales, kept).float(), meta]
    descriptor = Weight(kind, layouts.PLAIN, buffers).descriptor
    return restore(descriptor, [buffer.contiguous()[None] for buffer in buffers])


@vllm("linear", writes="out", note=REPACKED)
def cutlass_scaled_sparse_mm(
    out: Tensor,
    a: Tensor,
    bt_nzs: Tensor,
    bt_meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    weight = packed(_sparse_weight, bt_nzs, bt_meta, b_scales)
    scales = per_row("a_scales", a_scales, a)
    if a.element_size() == 1:
        _gemm.scaled_mm(out, a, scales, weight, bias)
    else:
        ops._row_scaled_linear(a, scales, weight, bias, out_dtype=short_name(out.dtype), out=out)


def _probe(name: str) -> Callable[[int], bool]:
    def probe(cuda_device_capability: int) -> bool:
        return f"cuda-sm{cuda_device_capability}" in TARGETS

    probe.__name__ = probe.__qualname__ = name
    return probe


for _name in (
    *(f"cutlass_scaled_mm_supports_{kind}" for kind in ("fp8", "block_fp8", "fp4")),
    *("cutlass_group_gemm_supported", "cutlass_sparse_scaled_mm_supported"),
):
    vllm(note="True for every GPU that kernmill has a target for.")(_probe(_name))
