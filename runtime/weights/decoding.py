"""The values that a quantized weight's arrays stand for."""

from typing import Any

import ml_dtypes
import numpy as np

from kernmill.runtime.dtypes import WeightType


def values_of(weight: WeightType, rows: dict[str, Any]) -> Any:
    """In f32, from rows as `layouts.decode` gives them. A permutation is left to the caller.

    Scales are combined before they meet the codes, so as to round as each format's makers do.
    """
    k = weight.shape[-1]

    def spread(name: str, step: int = 1) -> Any:
        """A part's entry for every `step` columns."""
        return rows[name].astype(np.float32)[:, np.arange(0, k, step) // weight.parts[name].step]

    codes, group, element = rows["codes"], weight.group_size, weight.element
    if element.is_integer:
        zeros = spread("zeros") + weight.zero_bias if "zeros" in weight.parts else weight.zero
        steps = codes.astype(np.float32) - zeros
    elif element.table:
        steps = np.array(element.table, np.float32)[codes]
    else:
        steps = codes.view(element.numpy).astype(np.float32)
    if weight.sparse:
        steps = _scattered(steps, rows["positions"])[:, :k]
    scales = spread("scales", group)
    if "super_scales" in rows:
        scales *= spread("super_scales", group)
    if "row_scales" in rows:
        factors = rows["row_scales"]
        scales = np.where(factors < 0, scales / np.abs(factors), scales * factors)
    group_of = np.arange(k) // group
    values = steps * scales[:, group_of]
    if "mins" in rows:
        values -= (spread("mins", group) * spread("super_mins", group))[:, group_of]
    return values


def powers_of_two(exponents: Any) -> Any:
    """bf16 holds every e8m0 number exactly, and its NaN."""
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).astype(ml_dtypes.bfloat16)


def _scattered(kept: Any, positions: Any) -> Any:
    dense = np.zeros((*positions.shape, 4), np.float32)
    places = np.stack((positions & 3, positions >> 2), axis=-1)
    np.put_along_axis(dense, places, kept.reshape(places.shape), axis=-1)
    return dense.reshape(len(dense), -1)
