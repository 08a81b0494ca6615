"""The hot path: finds the checked `Call` for some arguments with at most one dictionary lookup."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from kernmill.runtime.call import arrays
from kernmill.runtime.call.unrolled import Unrolled
from kernmill.runtime.weight import Weight

_CAPACITY = 1024


def _typed(value: Hashable) -> Hashable:
    return type(value), value  # True equals 1, but a check accepts only one of them.


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    """For each type of argument, the function that gives what a check depends on."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        maker: Callable[[Any], Hashable] = repr  # Rare, and mostly about to be refused.
        if issubclass(kind, Weight):
            maker = attrgetter("_key", "_state.layout")
        elif issubclass(kind, float):
            maker = type  # A run-time value.
        elif issubclass(kind, int | str | None):
            maker = _typed
        elif arrays.is_wrapper(kind):
            maker = type  # Always refused.
        elif family := arrays.family_of_type(kind):
            maker = family.key
        self[kind] = maker
        return maker


_KEY_MAKERS = _KeyMakers()

Caller = Callable[[Sequence[Any]], Any]
_Test = Callable[[Sequence[Any]], bool]


@cache
def _key_of(count: int) -> Callable[[Sequence[Any]], Hashable]:
    code = Unrolled(count)
    makers = code.name(_KEY_MAKERS)
    parts = (f"v{i} if v{i} is None else {makers}[type(v{i})](v{i}), " for i in range(count))
    code.add(f"return ({''.join(parts)})")
    return code.function()


def _test_for(example: Sequence[Any]) -> _Test:
    """Passes only values that have the example's key. For torch's tensors it is far quicker."""
    code, tests, tensors = Unrolled(len(example)), [], {}
    for index, value in enumerate(example):
        if value is None:
            tests.append(f"v{index} is None")
        elif (family := arrays.family_of(value)) and family.make_test:
            tensors[f"v{index}"], make_test = value, family.make_test
        else:
            kind, maker = code.name(type(value)), _KEY_MAKERS[type(value)]
            same = f"{code.name(maker)}(v{index}) == {code.name(maker(value))}"
            tests.append(f"type(v{index}) is {kind} and {same}")
    if not tensors:
        return _never
    tests.insert(0, f"{code.name(make_test(*tensors.values()))}({', '.join(tensors)})")
    code.add(f"return {' and '.join(tests)}")
    return code.function()


def _never(values: Sequence[Any]) -> bool:
    return False


def memoized(check: Callable[[Sequence[Any]], Caller]) -> Caller:
    """Call what `check` returns for the arguments, and check again only if their facts change."""
    calls: dict[Hashable, tuple[_Test, Caller]] = {}
    latest: tuple[_Test, Caller] = _never, _never  # Every layer of a model makes the same call.

    def call(values: Sequence[Any]) -> Any:
        nonlocal latest
        is_alike, checked = latest
        if not is_alike(values):
            key = _key_of(len(values))
            if (found := calls.get(key(values))) is None:
                checked = check(values)  # Which may pack weights, changing the key.
                if len(calls) >= _CAPACITY:
                    calls.clear()
                found = calls[key(values)] = _test_for(values), checked
            _, checked = latest = found
        return checked(values)

    return call
