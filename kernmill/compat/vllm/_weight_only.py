"""Products of floats and AWQ, GPTQ or GGUF weights."""

import torch
from torch import Tensor

from kernmill import formats, ops
from kernmill.compat import _gemm
from kernmill.compat._engine import vllm
from kernmill.compat._gemm import REPACKED, product_like
from kernmill.compat._weights import packed
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import short_name
from kernmill.runtime.ggml import BLOCKS
from kernmill.runtime.weight import Weight


@vllm("linear", note=REPACKED, fake=lambda x, qweight, *_: product_like(x, 8 * qweight.shape[1]))
def awq_gemm(
    x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int
) -> Tensor:
    return ops.linear(x, packed(formats.from_awq, qweight, qzeros, scales))


@vllm("_dequantize_awq")
def awq_dequantize(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Tensor:
    return ops._dequantize_awq(qweight, qzeros, scales)


def _gptq_weight(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    *,
    is_order: bool,
    v2: bool,
    bits: int,
) -> Weight:
    """With `is_order`, g_idx lists the columns in the order of their groups."""
    if g_idx is not None and is_order:
        columns, places = g_idx.sort()
        in_order = torch.arange(len(g_idx), device=g_idx.device)
        if len(g_idx) % len(scales) or not (g_idx.is_meta or (columns == in_order).all()):
            raise ArgumentError("g_idx: expected a permutation of whole groups, with use_exllama")
        g_idx = places // (len(g_idx) // len(scales))
    return formats.from_gptq(qweight, qzeros, scales, g_idx=g_idx, bits=bits, v2=v2)


@vllm("linear", note=REPACKED, fake=lambda a, qweight, *_: product_like(a, qweight.shape[1]))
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
    tensors = qweight, qzeros, scales, g_idx if g_idx.numel() else None
    weight = packed(_gptq_weight, *tensors, is_order=use_exllama, v2=use_v2_format, bits=bit)
    return ops.linear(a, weight)


@vllm(
    writes="q_weight", note="The private order is the stored one, so it only checks its arguments."
)
def gptq_shuffle(q_weight: Tensor, q_perm: Tensor, bit: int) -> None:
    if bit not in (2, 3, 4, 8):
        raise UnsupportedError(f"bit: expected 2, 3, 4 or 8, got {bit}")
    if q_perm.numel() not in (0, k := 32 * len(q_weight) // bit):
        raise ArgumentError(f"q_perm: expected 0 or {k} indices, got {q_perm.numel()}")


def _wna16_weight(
    q_weight: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor | None
) -> Weight:
    """Each row of q_weight has, for each input, the nibbles of 16 outputs."""
    if q_weight.dtype != torch.int32 or q_weight.dim() != 2 or q_weight.shape[1] % 16:
        raise ArgumentError(
            "q_weight: expected int32 [N/16, 2K], with K a multiple of 8,"
            f" got {q_weight.dtype} {list(q_weight.shape)}"
        )
    even, odd = q_weight.contiguous().view(torch.uint8).unflatten(1, (-1, 2, 8)).unbind(2)
    pairs = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), -1).flatten(2)
    qweight = pairs.mT.contiguous().flatten(0, 1).view(torch.int32).T
    if zeros is None:
        zeros = q_weight.new_full((len(scales), 2 * len(q_weight)), 0x88888888 - 2**32)
    return formats.from_gptq(qweight, zeros, scales, g_idx=g_idx, v2=True)


@vllm("linear", writes="output", note=f"The target, not `isa_hint`, picks the kernel. {REPACKED}")
def cpu_gemm_wna16(
    input: Tensor,
    q_weight: Tensor,
    output: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    pack_factor: int,
    isa_hint: str,
) -> None:
    if pack_factor != 8:
        raise UnsupportedError(f"pack_factor: expected 8, for 4 bits, got {pack_factor}")
    ops.linear(input, packed(_wna16_weight, q_weight, scales, zeros, g_idx), bias, out=output)


@vllm("_dequantize_gguf")
def ggml_dequantize(W: Tensor, type: int, m: int, n: int, dtype: torch.dtype | None) -> Tensor:
    name = _gemm.ggml_type(type)
    width = n // BLOCKS[name].values * BLOCKS[name].size
    if n % BLOCKS[name].values or W.numel() != m * width:
        raise ArgumentError(
            f"W: expected the whole blocks of {name} [{m}, {n}], got {W.numel()} bytes"
        )
    out_dtype = short_name(dtype or torch.float16)
    return ops._dequantize_gguf(W.reshape(m, width), type=name, out_dtype=out_dtype)


def _ggml_product(W: Tensor, X: Tensor, type: int, row: int) -> Tensor:
    weight = packed(_gemm.ggml_weight, W, type=type, shape=(row, X.shape[-1]))
    return ops.linear(X, weight, act_quant="int8" if X.is_cpu else None)


_ggml = vllm(
    "linear",
    note=f"X is rounded to int8 only on a CPU, and for K types in blocks of 256. {REPACKED}"
    " So keep each shard of a layer of mixed types in a tensor of its own.",
    fake=lambda W, X, type, row: product_like(X, row),
)


@_ggml
def ggml_mul_mat_a8(W: Tensor, X: Tensor, type: int, row: int) -> Tensor:
    return _ggml_product(W, X, type, row)


@_ggml
def ggml_mul_mat_vec_a8(W: Tensor, X: Tensor, type: int, row: int) -> Tensor:
    return _ggml_product(W, X, type, row)


vllm.left_out |= dict.fromkeys(
    (
        "gptq_marlin_gemm",
        "gptq_marlin_24_gemm",
        "machete_mm",
        "cutlass_w4a8_mm",
        "allspark_w8a16_gemm",
    ),
    "Its weights have a kernel's private layout. Load the checkpoint with `km.formats`.",
)
