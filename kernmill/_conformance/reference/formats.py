"""The private ops behind engines' matrix products."""

import gguf
import ml_dtypes
import numpy as np

from kernmill._conformance.reference.common import Array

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
