"""Products of floats and AWQ, GPTQ or GGUF weights."""

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, torch_op, with_axes
from kernmill.compat._encodings import awq_encoding, ggml_encoding, ggml_rows, ggml_type, group_of
from kernmill.compat._gemm import product_like
from kernmill.compat._weights import (
    FEW_ROWS,
    Stored,
    laid_out,
    warn_of_repacking,
    weight_of,
)
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import WeightType, short_name
from kernmill.runtime.weights.layouts import PANEL

# What `gptq_shuffle` writes cannot show its layout, so on every device it is that of GPUs.
_SHUFFLED, _DEPTH = "mma16.v1", 64


def _is_few(x: Tensor) -> bool:
    return x.dim() == 2 and len(x) <= FEW_ROWS


@torch_op(fake=lambda x, qweight, *_: product_like(x, 8 * qweight.shape[1]))
def awq_gemm(
    x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int
) -> Tensor:
    """Slow above 4 rows, where it repacks at each call."""
    if _is_few(x):
        return ops._int4_gemv(x, qweight, qzeros, scales, source="awq")
    return ops.linear(x, weight_of(*awq_encoding(qweight, qzeros, scales)))


def awq_dequantize(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Tensor:
    return ops._dequantize_awq(qweight, qzeros, scales)


def _by_index(x: Tensor, *tensors: Tensor | None, **options: object) -> Tensor:
    """The dense weight, for a `g_idx` whose groups may have any sizes."""
    dense: Tensor = ops._dequantize_by_index(*tensors, **options, out_dtype=short_name(x.dtype))
    warn_of_repacking(f"{short_name(x.dtype)}{list(dense.shape)}", dense.nbytes)
    return dense


def _gptq_shape(qweight: Tensor, bit: int) -> tuple[int, int]:
    if bit not in (2, 3, 4, 8):
        raise UnsupportedError(f"bit: expected 2, 3, 4 or 8, got {bit}")
    words, n = with_axes("qweight", qweight, "K * bit/32", "N").shape
    if qweight.dtype != torch.int32 or 32 * words % bit:
        raise ArgumentError(f"qweight: expected int32 words of whole {bit}-bit numbers")
    return n, 32 * words // bit


def _gptq_codes(qweight: Tensor, kind: WeightType, order: Tensor | None) -> dict[str, Stored]:
    stored = Stored(qweight, "gptq", {"order": order})
    return {part: stored for part in ("codes", "high") if part in kind.parts}


def _can_shuffle(kind: WeightType) -> bool:
    """There is no room for padding."""
    return kind.shape[0] % PANEL == kind.shape[1] % _DEPTH == 0


def _shuffled_codes(qweight: Tensor, kind: WeightType) -> dict[str, Stored]:
    low, high = qweight.reshape(-1).tensor_split([qweight.numel() * kind.low_bits // kind.bits])
    return {"codes": Stored(low, _SHUFFLED), "high": Stored(high, _SHUFFLED)}


@torch_op(fake=lambda a, qweight, *_: product_like(a, qweight.shape[1]))
def gptq_gemm(
    a: Tensor,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor,
    use_exllama: bool,
    use_v2_format: bool,
    bit: int,
) -> Tensor:
    """Slow on a CPU or without `use_exllama`, where it repacks at each call."""
    shape, offset = _gptq_shape(qweight, bit), int(not use_v2_format)
    order = g_idx if g_idx.numel() else None
    if order is not None and not use_exllama:
        options = {"source": "gptq", "bits": bit, "offset": offset}
        return ops.linear(a, _by_index(a, qweight, qzeros, scales, g_idx, **options))
    group, bias = group_of(shape[1], len(scales)), offset * (bit == 8)  # A byte cannot hold 256.
    kind = WeightType(f"int{bit}", shape, group, False, short_name(scales.dtype), zero_bias=bias)
    is_shuffled = use_exllama and _can_shuffle(kind)
    parts = _shuffled_codes(qweight, kind) if is_shuffled else _gptq_codes(qweight, kind, order)
    parts["scales"] = Stored(scales, "columns")
    parts["zeros"] = Stored(qzeros, "columns", {"offset": offset - bias})
    if order is not None and a.shape[-1] != shape[1]:
        raise ArgumentError(f"a: expected {shape[1]} columns, got {list(a.shape)}")
    return ops.linear(a if order is None else ops._select_columns(a, order), weight_of(kind, parts))


def gptq_shuffle(q_weight: Out, q_perm: Tensor, bit: int) -> None:
    """The codes get the layout of GPUs."""
    shape = _gptq_shape(q_weight, bit)
    kind = WeightType(f"int{bit}", shape)
    if q_perm.numel() and not q_perm.is_meta and sorted(q_perm.tolist()) != [*range(shape[1])]:
        raise ArgumentError(f"q_perm: expected no indices, or a permutation of {shape[1]}")
    if _can_shuffle(kind):
        parts = _gptq_codes(q_weight, kind, q_perm if q_perm.numel() else None)
        buffers = [laid_out(kind, _SHUFFLED, *part).flatten() for part in parts.items()]
        q_weight.copy_(torch.cat(buffers).view(torch.int32).view(q_weight.shape))


def cpu_gemm_wna16(
    input: Tensor,
    q_weight: Tensor,
    output: Out,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    pack_factor: int,
    isa_hint: str,
) -> None:
    """The target, not `isa_hint`, picks the kernel. Slow above 4 rows, where it repacks at each
    call. With `g_idx` it always does.
    """
    if pack_factor != 8:
        raise UnsupportedError(f"pack_factor: expected 8, for 4 bits, got {pack_factor}")
    if g_idx is not None and g_idx.numel():
        dense = _by_index(input, q_weight, zeros, scales, g_idx, source="wna16", bits=4)
        ops.linear(input, dense, bias, out=output)
        return
    if _is_few(input):
        ops._int4_gemv(input, q_weight, zeros, scales, bias, source="wna16", out=output)
        return
    panels, words = with_axes("q_weight", q_weight, "N/16", "2K").shape
    shape, group = (16 * panels, words // 2), group_of(words // 2, len(scales))
    kind = WeightType("int4", shape, group, zeros is None, short_name(scales.dtype))
    parts = {"codes": Stored(q_weight, "wna16"), "scales": Stored(scales, "columns")}
    if zeros is not None:
        parts["zeros"] = Stored(zeros, "columns")
    ops.linear(input, weight_of(kind, parts), bias, out=output)


def ggml_dequantize(W: Tensor, type: int, m: int, n: int, dtype: torch.dtype | None) -> Tensor:
    name, out_dtype = ggml_type(type), short_name(dtype or torch.float16)
    return ops._dequantize_gguf(ggml_rows(W, name, m, n), type=name, out_dtype=out_dtype)


@torch_op(fake=lambda W, X, type, row: product_like(X, row))
def ggml_mul_mat_a8(W: Tensor, X: Tensor, type: int, row: int) -> Tensor:
    """Slow above 4 rows, where it repacks at each call. Only then, and on a CPU, is X rounded to
    int8.
    """
    if _is_few(X):
        name = ggml_type(type)
        return ops._gguf_gemv(X, ggml_rows(W, name, 1, row, X.shape[1]), None, type=name)[:, 0]
    weight = weight_of(*ggml_encoding(W, type, row, X.shape[-1]))
    return ops.linear(X, weight, act_quant="int8" if X.is_cpu else None)


ggml_mul_mat_vec_a8 = ggml_mul_mat_a8
