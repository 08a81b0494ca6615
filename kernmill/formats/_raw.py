"""A format's raw tensors: checked, and brought to the host."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, FLOATS, WeightType, viewed
from kernmill.runtime.weight import RowSource, Weight, assemble
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.decoding import powers_of_two

_BYTES = ("float8_e8m0fnu", "float4_e2m1fn_x2")  # Taken as the u8 that files hold them in.


class Raw:
    """The first tensor, a matrix or a stack of them, sets the device and the count of experts.

    Every array that this gives has an axis of experts in front.
    """

    def __init__(self, name: str, first: Any, *dtypes: str) -> None:
        self._name = name
        self._family, facts = arrays.describe(name, first)
        if len(facts.shape) not in (2, 3) or 0 in facts.shape:
            raise ArgumentError(
                f"{name}: expected a matrix or a stack of them, got shape {list(facts.shape)}"
            )
        self.device, self.leading = facts.device, facts.shape[:-2]
        self.experts, (self.rows, self.columns) = math.prod(self.leading), facts.shape[-2:]
        self.first = self.array(name, first, dtypes, self.rows, self.columns)

    def host(self, name: str, tensor: Any, dtypes: Sequence[str]) -> Any:
        """In its own shape."""
        if isinstance(tensor, numbers.Real):
            tensor = _number(name, tensor, dtypes)
        family, facts = arrays.describe(name, tensor)
        if facts.dtype == "float8_e8m0fnu" and "bf16" in dtypes:
            return powers_of_two(self.host(name, tensor, ("u8",)))
        if facts.dtype in _BYTES:
            return self.host(name, viewed(tensor, "u8"), dtypes)
        if facts.dtype not in dtypes:
            raise ArgumentError(f"{name}: expected dtype {' or '.join(dtypes)}, got {facts.dtype}")
        if facts.device != "meta":
            return family.to_numpy(tensor)
        if self.device != "meta":
            raise ArgumentError(f"{name}: expected values, as {self._name} has, got a meta tensor")
        return np.broadcast_to(np.ones((), DTYPES[facts.dtype].long_name), facts.shape)

    def array(self, name: str, tensor: Any, dtypes: Sequence[str], *sizes: int | None) -> Any:
        """None stands for any size above zero."""
        array, due = self.host(name, tensor, dtypes), (*self.leading, *sizes)
        fits = (has == size if size else has for has, size in zip(array.shape, due, strict=True))
        if array.ndim != len(due) or not all(fits):
            shown = ", ".join(str(size or "any") for size in due)
            raise ArgumentError(
                f"{name}: expected shape [{shown}], to suit {self._name}, got {list(array.shape)}"
            )
        return array if self.leading else array[None]

    def each(self, name: str, tensor: Any, dtypes: Sequence[str] = FLOATS) -> Any:
        """One number for each expert, from that many or from one."""
        array = self.host(name, tensor, dtypes)
        if array.size not in (1, self.experts):
            wanted = f"one number{' or one for each expert' * (self.experts > 1)}"
            raise ArgumentError(f"{name}: expected {wanted}, got shape {list(array.shape)}")
        return np.broadcast_to(array.reshape(-1), self.experts)

    def per_row(self, name: str, tensor: Any, dtypes: Sequence[str], count: int = 0) -> Any:
        """[experts, N, groups], from that, from one number for each row, or for each matrix."""
        array, shape = self.host(name, tensor, dtypes), (self.experts, self.rows, max(count, 1))
        if array.size == 1 or array.shape[:1] == (array.size,) == (self.experts,):
            return np.broadcast_to(array.reshape(-1, 1, 1), shape)
        if array.ndim < len(self.leading) + 2:
            return np.broadcast_to(self.array(name, array, dtypes, self.rows)[..., None], shape)
        return self.array(name, array, dtypes, self.rows, count)

    def positive(self, name: str, tensor: Any) -> Any:
        values = self.each(name, tensor).astype(np.float32)
        if wrong := [value for value in values if not 0 < value < math.inf]:
            raise ArgumentError(f"{name}: expected a positive number, got {wrong[0]}")
        return values

    def type(self, format: str, n: int, k: int, **fields: Any) -> WeightType:
        return WeightType(format, (*self.leading, n, k), **fields)

    def weight(self, kind: WeightType, source: RowSource, **extras: Any) -> Weight:
        extras = {name: extras[name] for name in kind.extras}
        return assemble(kind, layouts.PLAIN, source, self._family, self.device, extras)


def _number(name: str, value: Any, dtypes: Sequence[str]) -> Any:
    if not (integers := [d for d in ("i32", "i8") if d in dtypes]):
        return np.array(value, np.float32)
    limits = np.iinfo(DTYPES[integers[0]].long_name)
    if value % 1 or not limits.min <= value <= limits.max:
        raise ArgumentError(f"{name}: expected an integer that fits {integers[0]}, got {value}")
    return np.array(value, limits.dtype)


def shape_of(name: str, tensor: Any) -> tuple[int, ...]:
    return arrays.describe(name, tensor)[1].shape


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, numbers.Integral | np.bool_) or value not in (False, True):
            raise ArgumentError(f"{name}: expected True or False, got {value!r}")


def group_of(name: str, k: int, groups: int, group: int | None) -> int | None:
    """The columns that share a scale, or None for all, where `name` has so many scales a row."""
    if group is None and k % groups:
        raise ArgumentError(
            f"{name}: expected a count of groups that divides K = {k}, got {groups};"
            " if the last group is partial, pass its full size"
        )
    if group is not None and (type(group) is not int or not (group > 0 or group == -1)):
        raise ArgumentError(f"group: expected a positive integer, -1 or None, got {group!r}")
    size = k // groups if group is None else k if group == -1 else group
    if groups != -(-k // size):
        raise ArgumentError(
            f"{name}: expected {-(-k // size)} groups of {size} for K = {k}, got {groups}"
        )
    return size if groups > 1 else None
