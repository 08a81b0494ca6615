"""The values that a quantized weight's arrays stand for."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from kernmill.runtime.dtypes import WeightType


def dequantized(
    weight: WeightType,
    elements: Any,
    entries: Callable[[str], Any],
    where: Callable[..., Any],
    by_column: Callable[[Any], Any] = lambda array: array,
) -> Any:
    """The formula of every format, for NumPy or torch. Integer `elements` are the codes.

    `by_column` makes a part's `entries` match the elements. Scales are combined before they meet
    those, so as to round as each format's makers do.
    """
    if "zeros" in weight.parts:
        elements = elements - by_column(entries("zeros") + weight.zero_bias)
    elif weight.zero:
        elements = elements - weight.zero
    scales = entries("scales")
    if weight.spec.super_scales:
        scales = scales * entries("super_scales")
    if weight.spec.row_scales:
        factors = entries("row_scales")
        scales = scales * where(factors >= 0, factors, 1) / where(factors < 0, -factors, 1)
    values = elements * by_column(scales)
    if not weight.spec.mins:
        return values
    mins = entries("mins")
    return values - by_column(mins * entries("super_mins") if weight.spec.super_scales else mins)


def values_of(weight: WeightType, rows: dict[str, Any]) -> Any:
    """In f32, from rows as `layouts.decode` gives them. A permutation is left to the caller."""
    k, group, element, codes = weight.stored_k, weight.group_size, weight.element, rows["codes"]

    def by_group(name: str) -> Any:
        return rows[name].astype(np.float32)[:, np.arange(0, k, group) // weight.parts[name].step]

    if element.table:
        elements = np.array(element.table, np.float32)[codes]
    else:
        elements = (codes.view(element.numpy) if element.dtype else codes).astype(np.float32)
    if weight.sparse:
        elements = _scattered(elements, rows["positions"], weight.zero)[:, :k]
    return dequantized(weight, elements, by_group, np.where, lambda a: a[:, np.arange(k) // group])


def powers_of_two(exponents: Any) -> Any:
    """bf16 holds every e8m0 number exactly, and its NaN."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).astype(ml_dtypes.bfloat16)


def _scattered(kept: Any, positions: Any, zero: int) -> Any:
    dense = np.full((*positions.shape, 4), zero, np.float32)
    places = np.stack((positions & 3, positions >> 2), axis=-1)
    np.put_along_axis(dense, places, kept.reshape(places.shape), axis=-1)
    return dense.reshape(len(dense), -1)
