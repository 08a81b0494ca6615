"""Quantizers. What comes before one is not rounded, so their cases with a source are f32."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kernmill._conformance.reference import rows
from kernmill._conformance.reference.common import Array

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_e4m3(x: Array) -> Array:
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float)


def to_e2m1(x: Array) -> Array:
    """The codes, two to a byte."""
    evens_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = np.abs(np.abs(x)[..., None] - E2M1[evens_first]).argmin(-1)
    codes = evens_first[nearest] + 8 * np.signbit(x)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def _to_codes(x: Array, fp8: bool) -> Array:
    return to_e4m3(x) if fp8 else np.clip(np.rint(x), -128, 127)


def _over(x: Array, scale: Array) -> Array:
    return x / np.where(scale > 0, scale, np.inf)


def _by_groups(
    y: Array, group: int | None, quantize: Callable[[Array], tuple[Array, ...]]
) -> tuple[Array, ...]:
    """`quantize` gives a group's codes, and then its terms."""
    group = group or y.shape[-1]
    parts = [quantize(y[..., i : i + group]) for i in range(0, y.shape[-1], group)]
    return tuple(np.concatenate(each, -1) for each in zip(*parts, strict=True))


def _amax(y: Array) -> Array:
    return np.abs(y).max(-1, keepdims=True)


def _with_zero_point(y: Array) -> tuple[Array, ...]:
    low = y.min(-1, keepdims=True)
    scale = np.maximum(y.max(-1, keepdims=True) - low, _amax(y) / 8192) / 255
    zero = np.rint(-128 - _over(low, scale))
    return _to_codes(np.rint(_over(y, scale)) + zero, False), scale, zero


def _to_nvfp4(y: Array, global_scale: Array) -> tuple[Array, ...]:
    def quantize(block: Array) -> tuple[Array, ...]:
        scale = to_e4m3(global_scale * _amax(block) / 6)
        return to_e2m1(_over(block * global_scale, scale)), scale

    return _by_groups(y, 16, quantize)


def quantize_rows(
    x: Array, format: str, group: int | None = None, power_of_two: bool = False,
    zero_point: bool = False, scale: Array = None, global_scale: Array = None,
    activation: str | None = None, norm_weight: Array = None, **norm: Any,
) -> tuple[Array, ...]:  # fmt: skip
    y, fp8 = rows.gated_activation(x, activation) if activation else x, format == "fp8"
    y = y if norm_weight is None else rows.rms_norm(y, norm_weight, **norm)

    def quantize(part: Array) -> tuple[Array, ...]:
        found = _amax(part) / (448 if fp8 else 127)
        found = 2 ** np.ceil(np.log2(np.maximum(found, 1e-10))) if power_of_two else found
        found = found if scale is None else np.full_like(found, scale[0])
        return _to_codes(_over(part, found), fp8), found

    if format == "nvfp4":
        return _to_nvfp4(y, global_scale)
    return _by_groups(y, group, _with_zero_point if zero_point else quantize)
