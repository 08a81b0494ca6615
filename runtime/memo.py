"""The hot path: finds the checked `Call` for some arguments with one dictionary lookup."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernmill.runtime import arrays
from kernmill.runtime.weight import Weight

_CAPACITY = 1024


def _weight_key(weight: Weight) -> Hashable:
    return weight._key, weight._state.layout


def _itself(value: Hashable) -> Hashable:
    return value


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    """For each type of argument, the function that gives what a check depends on."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        maker: Callable[[Any], Hashable] = repr  # Rare, and mostly about to be refused.
        if issubclass(kind, Weight):
            maker = _weight_key
        elif issubclass(kind, float):
            maker = type  # A run-time value.
        elif issubclass(kind, int | str | None):
            maker = _itself
        elif arrays.is_wrapper(kind):
            maker = type  # Always refused.
        elif family := arrays.family_of_type(kind):
            maker = family.key
        self[kind] = maker
        return maker


_KEY_MAKERS = _KeyMakers()

Caller = Callable[[Sequence[Any]], Any]


def _key(values: Sequence[Any]) -> Hashable:
    return tuple([v if v is None else _KEY_MAKERS[type(v)](v) for v in values])


def memoized(check: Callable[[Sequence[Any]], Caller]) -> Caller:
    """Call what `check` returns for the arguments, and check again only if their facts change."""
    calls: dict[Hashable, Caller] = {}

    def call(values: Sequence[Any]) -> Any:
        if (checked := calls.get(_key(values))) is None:
            checked = check(values)
            if len(calls) >= _CAPACITY:
                calls.clear()
            calls[_key(values)] = checked  # The check may have packed weights, changing the key.
        return checked(values)

    return call
