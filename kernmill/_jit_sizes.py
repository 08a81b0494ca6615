"""Traces a function for as many values of its dynamic sizes as one program can serve.

Most functions are the same for all sizes. One that bounds a size, as `table[:n]` does, or branches
on it, gets a trace for each range that calls meet.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from kernmill.compiler import small_sizes
from kernmill.compiler.function import Function
from kernmill.compiler.graph import Graph
from kernmill.compiler.read import read
from kernmill.compiler.trace import FixedSizeError, trace
from kernmill.errors import ArgumentError, SpecError
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.manifest import TensorParameter
from kernmill.targets import Target

Sizes = Mapping[str, int]


class Variant(NamedTuple):
    graph: Graph
    serves: Callable[[Sizes], bool]
    examples: dict[str, int] | None = None  # None: any sizes will do to lower its regions.
    guards: str = ""


def variant_for(function: Function, target: Target, device: str, sizes: Sizes) -> Variant:
    """One that serves these sizes."""
    try:
        graph = read(function, trace(function, target, device))
    except SpecError as why:
        if not sizes or isinstance(why, FixedSizeError):  # Each size would compile anew.
            raise
        return _for_range(function, target, device, sizes)
    if not (refusal := small_sizes.refusal(graph.checks, sizes)):
        return Variant(graph, lambda sizes: not small_sizes.refusal(graph.checks, sizes))
    try:
        return _for_range(function, target, device, sizes)
    except SpecError:
        raise ArgumentError(f"{function.name}: {refusal}") from None


def _for_range(function: Function, target: Target, device: str, sizes: Sizes) -> Variant:
    fixed = {name: size for name, size in sizes.items() if size < 2}  # torch cannot trace these.
    while True:
        narrowed = _with_static(function, fixed)
        examples = {name: size for name, size in sizes.items() if name not in fixed}
        try:
            traced = trace(narrowed, target, device, examples)
            break
        except FixedSizeError as why:
            fixed[why.size] = sizes[why.size]
    guards = traced.guards

    def serves(sizes: Sizes) -> bool:
        if any(sizes[name] != fixed[name] if name in fixed else sizes[name] < 2 for name in sizes):
            return False
        return all(guard.xreplace({s: sizes[s.name] for s in guard.free_symbols}) for guard in guards)

    return Variant(read(narrowed, traced), serves, examples, "".join(sorted(map(str, guards))))


def _with_static(function: Function, sizes: Sizes) -> Function:
    def narrowed(parameter: Any) -> Any:
        if not isinstance(parameter, TensorParameter):
            return parameter
        shape = (sizes.get(n, n) if isinstance(n, str) else n for n in parameter.type.shape)
        return replace(parameter, type=TensorType(parameter.type.dtype, tuple(shape)))

    return replace(function, parameters=tuple(map(narrowed, function.parameters)))
