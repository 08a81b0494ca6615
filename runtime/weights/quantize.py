"""Round-to-nearest quantization of a float matrix."""

import math
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, _unknown
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, FLOATS, WeightType
from kernmill.runtime.weight import Weight, assemble
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.formats import E4M3, FORMATS, Element

# Rounding to nearest does not do for the K-quants, whose makers search for their scales.
QUANTIZABLE = tuple(n for n, f in FORMATS.items() if f.element.bits <= 8 and f.has_plain_scales)
SAFE_PEAK = 65504  # Up to it, no scale overflows.


def type_for(
    weight: Any, format: str, group: int | None, symmetric: bool, reduce_range: bool
) -> WeightType:
    """Checks the arguments of `km.quantize`."""
    _, facts = arrays.describe("weight", weight)
    if facts.dtype not in FLOATS:
        raise ArgumentError(f"weight: expected one of {', '.join(FLOATS)}, got {facts.dtype}")
    if format not in QUANTIZABLE:
        raise ArgumentError(_unknown("format", format, QUANTIZABLE))
    return WeightType(format, facts.shape, group, symmetric, reduce_range=reduce_range)


def in_numpy(weight: Any, kind: WeightType) -> Weight:
    family, facts = arrays.describe("weight", weight)
    host: Any = [] if facts.device == "meta" else family.to_numpy(weight)
    matrices = host if len(facts.shape) == 3 or facts.device == "meta" else [host]
    overall = [row_scale(kind, _peak(m)) if kind.spec.row_scales else None for m in matrices]

    def source(expert: int, rows: slice) -> dict[str, Any]:
        return rounded_rows(matrices[expert][rows].astype(np.float32), kind, overall[expert])

    return assemble(kind, layouts.PLAIN, source, family, facts.device)


def rounded_rows(rows: Any, kind: WeightType, row_scales: Any) -> dict[str, Any]:
    """From f32, as `layouts.encode` takes them. The kernel gives the same bits."""
    groups = _grouped(rows, kind)
    if kind.spec.row_scales:
        found = _with_two_scales(groups, kind.element, np.broadcast_to(row_scales, (len(rows), 1)))
    elif kind.element.is_integer:
        found = _to_integers(groups, kind)
    else:
        scales = _scales(groups, kind)
        steps = groups / np.where(scales, scales, 1)[..., None]
        found = {"codes": _codes(steps, kind.element), "scales": scales}
    return found | {"codes": found["codes"].reshape(len(rows), -1)[:, : rows.shape[1]]}


def row_scale(kind: WeightType, peak: Any) -> Any:
    """NVFP4's rule: a scale for the whole matrix brings the groups' into the range of fp8."""
    return np.maximum(peak / np.float32(E4M3.largest * kind.element.largest), np.float32(2**-100))


def _peak(matrix: Any) -> Any:
    slabs = np.array_split(matrix, min(len(matrix), 1 + (matrix.size >> 20)))
    return max(np.abs(slab.astype(np.float32)).max() for slab in slabs)


def _grouped(rows: Any, weight: WeightType) -> Any:
    if not np.isfinite(rows).all():
        raise ArgumentError("weight: expected finite values, got NaN or infinity")
    padded = np.pad(rows, ((0, 0), (0, weight.groups * weight.group_size - rows.shape[1])))
    return padded.reshape(len(rows), weight.groups, weight.group_size)


def _codes(steps: Any, element: Element) -> Any:
    """Those of the nearest elements. Larger numbers saturate."""
    if element.dtype:
        return steps.clip(-element.largest, element.largest).astype(element.numpy).view(np.uint8)
    order = np.argsort(element.table).astype(np.uint8)
    values = np.array(element.table)[order]
    return order[np.searchsorted((values[1:] + values[:-1]) / 2, steps)]


def _scales(groups: Any, weight: WeightType) -> Any:
    """For elements that are floats, or in a table."""
    element, high, low = weight.element, groups.max(-1).clip(0), groups.min(-1).clip(None, 0)
    peaks = np.maximum(high, -low)
    if weight.spec.power_of_two:  # The OCP's rule: the peak has an element's largest exponent.
        exponents = (np.abs(peaks).view(np.int32) >> 23) - 127 - int(math.log2(element.largest))
        return np.ldexp(np.float32(1), exponents.clip(-126))
    scales = peaks / element.largest
    if element.table:  # It may reach further on one side, which a negative scale gives the other.
        top, bottom = max(element.table), min(element.table)
        plus, minus = np.maximum(high / top, low / bottom), np.maximum(low / -top, high / -bottom)
        scales = np.where(plus <= minus, np.abs(plus), -minus)
    if weight.scale == "bf16":
        return np.where(scales < 0, -1, 1).astype(np.float32) * _round_up(np.abs(scales))
    dtype = np.dtype(DTYPES[weight.scale].long_name)
    if np.abs(scales).max() > np.finfo(dtype).max:
        raise ArgumentError(f"weight: expected values whose scales fit {weight.scale}")
    return scales.astype(dtype).astype(np.float32)


def _with_two_scales(groups: Any, element: Element, overall: Any) -> dict[str, Any]:
    wanted = np.abs(groups).max(-1) / np.float32(element.largest) / overall
    scales = wanted.clip(2**-6, E4M3.largest).astype(E4M3.numpy)
    codes = _codes(groups * (1 / overall / scales.astype(np.float32))[..., None], element)
    return {"codes": codes, "scales": scales, "row_scales": overall}


def _to_integers(groups: Any, weight: WeightType) -> dict[str, Any]:
    top = (1 << weight.bits - weight.reduce_range) - 1
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    if not np.isfinite(high - low).all():
        raise ArgumentError("weight: expected finite values, got a range beyond f32's")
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
    codes = codes.clip(0, top) + 64 * weight.reduce_range  # The zero point stays 128.
    return {"codes": codes.astype(np.uint8), "scales": scales, "zeros": zeros}


def _round_up(step: Any) -> Any:
    """The next normal bf16 number, so that no value falls outside the codes' range."""
    bits = np.maximum(step, np.finfo(np.float32).tiny).astype(np.float32).view(np.uint32)
    return ((bits + 0xFFFF) & np.uint32(0xFFFF0000)).view(np.float32)
