"""Round-to-nearest quantization of a float matrix."""

from typing import Any

import ml_dtypes
import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime import arrays, layouts
from kernmill.runtime.dtypes import FLOATS, FP8_MAX, WeightType
from kernmill.runtime.weight import Weight, assemble


def quantize(
    weight: Any, format: str, *, group: int | None = None, symmetric: bool = True
) -> Weight:
    """Quantize a tensor [N, K] or [E, N, K] to "int4", "int8" or "fp8" (e4m3), on its device.

    Each `group` of columns in a row shares a scale; None makes the row one group, and the last
    group may be partial. With `symmetric=False` a group of integers also has a zero point.
    """
    family, facts = arrays.describe("weight", weight)
    if facts.dtype not in FLOATS:
        raise ArgumentError(f"weight: expected one of {', '.join(FLOATS)}, got {facts.dtype}")
    kind = WeightType(format, facts.shape, group, symmetric)
    host: Any = None if facts.device == "meta" else family.to_numpy(weight)

    def source(expert: int, rows: slice) -> list[Any]:
        matrix = host[expert] if host.ndim == 3 else host
        return _quantize_rows(matrix[rows].astype(np.float32), kind)

    return assemble(kind, layouts.PLAIN, source, family, facts.device)


def _quantize_rows(rows: Any, weight: WeightType) -> list[Any]:
    k, top = rows.shape[1], (1 << weight.bits) - 1
    padded = np.pad(rows, ((0, 0), (0, weight.groups * weight.group_size - k)))
    groups = padded.reshape(len(rows), weight.groups, weight.group_size)
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    if not np.isfinite(high - low).all():
        raise ArgumentError("weight: expected finite values, got NaN or infinity")
    if weight.format == "fp8":
        scales = _round_up(np.maximum(high, -low) / FP8_MAX)
        codes = (groups / scales[..., None]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return [codes.reshape(len(rows), -1)[:, :k], scales.astype(ml_dtypes.bfloat16)]
    if weight.symmetric:
        # There is one more code below zero than above it, so the largest value goes to that side.
        middle = np.float32(top // 2 + 1)
        largest, other = np.maximum(high, -low), np.minimum(high, -low)
        step = np.maximum(largest / middle, other / (middle - 1))
        scales = _round_up(step) * np.where(high > -low, -1, 1).astype(np.float32)
        zeros = np.full_like(scales, middle)
    else:
        scales = _round_up((high - low) / top)
        zeros = np.rint(-low / scales)
    codes = np.rint(groups / scales[..., None]) + zeros[..., None]
    codes = codes.clip(0, top).astype(np.uint8).reshape(len(rows), -1)[:, :k]
    parts = [codes, scales.astype(ml_dtypes.bfloat16)]
    return parts if weight.symmetric else [*parts, zeros.astype(np.uint8)]


def _round_up(step: Any) -> Any:
    """The next normal bf16 number, so that no value falls outside the codes' range."""
    bits = np.maximum(step, np.finfo(np.float32).tiny).astype(np.float32).view(np.uint32)
    return ((bits + 0xFFFF) & np.uint32(0xFFFF0000)).view(np.float32)
