"""Finds what is malformed in a manifest, so that the rest of the runtime may rely on it.

A manifest that is well formed but untrue to its code passes. Only the digest guards against that.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from kernmill.runtime import expr
from kernmill.runtime.artifact.manifest import (
    SMS,
    Copy,
    Fill,
    KernelLaunch,
    Manifest,
    Plan,
    ScalarParameter,
    Signature,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.weights import layouts


def verify(manifest: object) -> None:
    """Raises a `ValueError`."""
    _expect(_test_of(Manifest)(manifest), "a Manifest")
    assert isinstance(manifest, Manifest)
    for name, signature in manifest.entries.items():
        try:
            _verify_signature(signature)
            _expect(bool(signature.plan) == (manifest.device in ("cuda", "hip")), "a GPU's plan")
        except ValueError as why:
            raise ValueError(f"{name}: {why}") from None


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


@cache
def _test_of(kind: Any) -> Callable[[Any], bool]:
    """Whether a value is what an annotation says."""
    origin, tests = get_origin(kind), [_test_of(part) for part in get_args(kind) if part is not ...]
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        return lambda value: type(value) is dict and all(map(tests[1], value.values()))
    if origin is tuple and ... in get_args(kind):
        return lambda value: type(value) is tuple and all(map(tests[0], value))
    if origin is tuple:
        return lambda value: (
            type(value) is tuple
            and len(value) == len(tests)
            and all(test(item) for test, item in zip(tests, value, strict=True))
        )
    if dataclasses.is_dataclass(kind):
        fields = {name: _test_of(hint) for name, hint in kind.__annotations__.items()}

        def test(value: Any) -> bool:
            if type(value) is not kind:
                return False
            for name, holds in fields.items():
                if not holds(field := getattr(value, name)):
                    raise ValueError(f"{type(value).__name__}.{name} cannot be {field!r:.100}")
            return True

        return test
    if kind is Any:
        return lambda value: True
    return lambda value: isinstance(value, int | float if kind is float else kind)


def _verify_signature(signature: Signature) -> None:
    parameters = signature.parameters
    tensors = {p.name: p.type for p in parameters if isinstance(p, TensorParameter)}
    scalars = {p.name: p.type for p in parameters if isinstance(p, ScalarParameter)}
    results = {f"result.{number}": result for number, result in enumerate(signature.results)}
    parts = [
        f"{p.name}.{part}"
        for p in parameters
        if isinstance(p, WeightParameter)
        for part in layouts.buffer_types(p.type, layouts.PLAIN)
    ]
    _expect(len({p.name for p in parameters}) == len(parameters), "distinct parameters")
    _expect(0 <= signature.positional <= len(parameters), "a count of positional parameters")
    _expect(signature.tape_bytes >= 0, "a size of command list")
    _among("dtype", (kind.dtype for kind in (tensors | results).values()), DTYPES)
    _among("type of scalar", scalars.values(), ("f32", "i32"))

    moving = [f"{name}.address" for name in (*tensors, *parts, *results)]
    moving += (f"{name}.value" for name in scalars)
    _expect(sorted(signature.moving) == sorted(moving), "an input for each buffer and scalar")
    given = [size for kind in tensors.values() for size in kind.shape]
    _expect(not any(isinstance(size, tuple) for size in given), "numbers and names as sizes")
    sizes = {size for size in given if isinstance(size, str)}
    strides = [f"{n}.stride{axis}" for n, t in tensors.items() for axis in range(len(t.shape))]
    computed = [size for kind in results.values() for size in kind.shape]
    computed += (side for check in signature.checks for side in (check.expected, check.actual))
    _among("size", (*_names(computed), *signature.idle_if_zero, *signature.never_zero), sizes)
    _among("input", signature.fixed, {*sizes, *strides})
    _among("buffer", signature.spans, {*tensors, *parts, *results})
    _among("result", returned_indices(signature.returns), range(len(parameters) + len(results)))
    if signature.plan:
        inputs = *signature.moving, *signature.fixed
        _verify_plan(signature.plan, {*inputs, SMS, "status", "scratch"})


def _verify_plan(plan: Plan, known: set[str]) -> None:
    for name, value in plan.values:
        _among("value", expr.names(value), known)
        known.add(name)
    used = [plan.scratch_bytes]
    for step in plan.steps:
        match step:
            case KernelLaunch():
                _expect(len(step.grid) == len(step.block) == 3, "a grid and a block of 3 axes")
                used += *step.grid, *step.arguments
            case Copy():
                used += step.source, step.destination, step.size
            case Fill():
                used += step.destination, step.size, step.pattern
    _among("value", _names(used), known)


def _among(what: str, used: Iterable[object], known: Any) -> None:
    for name in used:
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}")


def _names(exprs: Iterable[object]) -> Iterator[str]:
    return (name for each in exprs for name in expr.names(each))


def returned_indices(returns: Any) -> Iterator[int]:
    match returns:
        case None:
            pass
        case int():
            yield returns
        case ("tuple" | "list", *items):
            for item in items:
                yield from returned_indices(item)
        case ("dict", *pairs) if all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            for pair in pairs:
                yield from returned_indices(pair[1])
        case _:
            raise ValueError(f"{returns!r:.100} cannot be returned")
