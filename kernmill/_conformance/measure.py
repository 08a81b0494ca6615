"""How far a result is from its reference, and how far it may be. Needs no torch."""

from typing import Any

import numpy as np

from kernmill._conformance.runner import Mismatch
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import FLOATS, short_name
from kernmill.runtime.weight import Weight

IDENTICAL = 0.0
NEIGHBOURS = "neighbours"  # A number that f32 puts on the other side of a tie gets the next code.
Bound = float | str  # One of those, or the relative error that floats must stay under.


def _is_float(array: Any) -> bool:
    return "float" in str(array.dtype)


def exact(value: Any) -> Any:
    """A tensor or a Weight as a float64 or int64 array of its own."""
    if isinstance(value, Weight):
        value = value.dequantize()
    if not (family := arrays.family_of(value)):
        return value
    if family is not arrays.NUMPY:
        value = (value.double() if _is_float(value) else value).detach().cpu().numpy()
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return value.astype(np.float64 if _is_float(value) else np.int64, order="C")


def error(actual: Any, expected: Any) -> float:
    """The relative L2 error. Infinities must agree exactly, and any NaN makes it NaN."""
    actual, expected = exact(actual), exact(expected)
    if actual.shape != expected.shape:
        raise Mismatch(f"expected shape {list(expected.shape)}, got {list(actual.shape)}")
    differing = actual != expected
    distance = np.linalg.norm(actual[differing] - expected[differing])
    return float(distance and distance / np.linalg.norm(expected[np.isfinite(expected)]))


def compare(name: str, actual: Any, expected: Any, bound: Bound) -> None:
    """Raises `Mismatch` unless `actual` is within the bound. Integers must be equal."""
    found, dtype = error(actual, expected), short_name(actual.dtype)
    if isinstance(bound, str):
        if dtype not in FLOATS:
            return _compare_codes(name, exact(actual), expected, dtype)
        bound = 1e-5
    limit = bound if _is_float(actual) else IDENTICAL
    if not (found == 0 or found < limit):
        raise Mismatch(f"{name} has a relative error of {found:.2g}, and the limit is {limit:g}")


def _compare_codes(name: str, found: Any, expected: Any, dtype: str) -> None:
    step = np.maximum(np.abs(expected) / 8, 2**-9) if dtype == "fp8" else 1
    nibbles = [found % 16 - expected % 16, found // 16 - expected // 16]
    if not (np.abs(nibbles if dtype == "u8" else found - expected) <= step).all():
        raise Mismatch(f"{name} has a code that is more than one step off")
    if (count := (found != expected).sum()) > found.size // 100:
        raise Mismatch(f"{name} has {count} of {found.size} codes one step off")
