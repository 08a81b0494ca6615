"""The hot path: finds the checked `Call` for some arguments with one dictionary lookup."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from kernmill.runtime import arrays
from kernmill.runtime.unrolled import Unrolled
from kernmill.runtime.weight import Weight

_CAPACITY = 1024


def _itself(value: Hashable) -> Hashable:
    return value


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    """For each type of argument, the function that gives what a check depends on."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        maker: Callable[[Any], Hashable] = repr  # Rare, and mostly about to be refused.
        if issubclass(kind, Weight):
            maker = attrgetter("_key", "_state.layout")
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


@cache
def _key_of(count: int) -> Callable[[Sequence[Any]], Hashable]:
    code = Unrolled(count)
    makers = code.name(_KEY_MAKERS)
    parts = (f"v{i} if v{i} is None else {makers}[type(v{i})](v{i}), " for i in range(count))
    code.add(f"return ({''.join(parts)})")
    return code.function()


def memoized(check: Callable[[Sequence[Any]], Caller]) -> Caller:
    """Call what `check` returns for the arguments, and check again only if their facts change."""
    calls: dict[Hashable, Caller] = {}

    def call(values: Sequence[Any]) -> Any:
        key = _key_of(len(values))
        if (checked := calls.get(key(values))) is None:
            checked = check(values)
            if len(calls) >= _CAPACITY:
                calls.clear()
            calls[key(values)] = checked  # The check may have packed weights, changing the key.
        return checked(values)

    return call
