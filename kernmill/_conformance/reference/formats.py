"""The private ops behind engines' matrix products."""

import gguf
import ml_dtypes
import numpy as np

from kernmill._conformance.reference.common import Array
from kernmill.runtime.weight import parse_descriptor
from kernmill.runtime.weights import layouts

_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _fp4_linear(x: Array, x_scale: Array, weight: Array, alpha: Array, out_dtype: str) -> Array:
    x_scale = x_scale.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    m, k = np.indices((len(x), 2 * x.shape[1]))
    scales = x_scale[m // 128, k // 64 * 512 + m % 32 * 16 + m // 32 % 4 * 4 + k // 16 % 4]
    return alpha * (_FP4[x[m, k // 2] >> k % 2 * 4 & 15] * scales) @ weight.T


def _row_scaled_linear(
    x: Array, x_scale: Array, weight: Array, bias: Array, out_dtype: str
) -> Array:
    return x_scale * (x @ weight.T) + bias


def _sigmoid_gate(x: Array, weight: Array, values: Array, bias: Array) -> Array:
    return values / (1 + np.exp(-(x @ weight.T + bias)))


def _dequantize_awq(qweight: Array, qzeros: Array, scales: Array) -> Array:
    out = np.empty((len(qweight), scales.shape[1]))
    group = len(qweight) // len(scales)
    for nibble, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        zeros = (qzeros >> 4 * nibble & 15).repeat(group, axis=0)
        out[:, column::8] = (qweight >> 4 * nibble & 15) - zeros
    return out * scales.repeat(group, axis=0)


def _dequantize_gguf(data: Array, type: str, out_dtype: str) -> Array:
    kind = gguf.GGMLQuantizationType[type]
    if not len(data):
        return np.empty(gguf.quant_shape_from_byte_shape(data.shape, kind))
    return gguf.quants.dequantize(data.astype(np.uint8), kind).astype(np.float64)


def _fields(words: Array, bits: int) -> Array:
    stream = (words[..., None] >> np.arange(32) & 1).reshape(len(words), -1, bits)
    return stream @ (1 << np.arange(bits))


def _dequantize_by_index(
    codes: Array, zeros: Array, scales: Array, g_idx: Array, source: str, bits: int, offset: int,
    out_dtype: str,
) -> Array:  # fmt: skip
    steps = _fields(codes.T, bits) - (_fields(zeros, bits)[g_idx].T + offset)
    return np.where(g_idx < 0, 0, steps * scales[g_idx].T)


def _repack(data: Array, packed: Array, weight: str, part: str, source: str, ids: Array) -> None:
    kind, layout = parse_descriptor(weight)
    for expert in set(ids.flat) & set(range(len(data))):
        nothing = np.zeros_like(data[expert, :1])
        codes = _dequantize_awq(data[expert], nothing, np.ones((1, kind.shape[-2])))
        packed[expert] = layouts.encode_part(kind, layout, part, codes.T).view(np.int32)


def _byte_gemv(
    x: Array, x_scale: Array, weight: Array, scales: Array, bias: Array, out_dtype: str,
    x_zero: Array = None, sums: Array = None,
) -> Array:  # fmt: skip
    n, k = weight.shape
    if scales.shape[1] == 1:
        corrected = x @ weight.T - (0 if sums is None else x_zero * sums)
        return x_scale[:, 0] * corrected * scales[:, 0, 0] + bias
    factors = np.kron(scales[..., 0], np.ones((128, 128)))[:n, :k]
    return (x * x_scale[..., 0].repeat(128, 1)[:, :k]) @ (weight * factors).T + bias


def _gguf_gemv(x: Array, data: Array, ids: Array, type: str) -> Array:
    weights = _dequantize_gguf(data, type, "f32")[ids]
    return np.where(ids[..., None] < 0, 0, np.einsum("tk,tcnk->tcn", x, weights))


def _int4_gemv(x: Array, codes: Array, zeros: Array, scales: Array, bias: Array) -> Array:
    return x @ _dequantize_awq(codes, zeros, scales) + bias
