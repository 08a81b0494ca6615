"""A function with one trace for each state that it has been called in."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch._C import _is_any_autocast_enabled

from kernmill import _cache
from kernmill._jit import eager
from kernmill._jit.arguments import split
from kernmill._jit.compiled import Dynamic, artifact_of
from kernmill._jit.guard import Guard
from kernmill._jit.tracer import Traced, Tracer, strided_among
from kernmill._jit.views import ResultViews
from kernmill.runtime.call import arrays, memo, status
from kernmill.runtime.call.unrolled import Unrolled
from kernmill.runtime.drivers import devices
from kernmill.runtime.program import Program
from kernmill.runtime.weight import Weight, pack
from kernmill.targets import Target

_CAPACITY = 1024
_PATIENCE = 8  # Calls in a row that may need a trace before that is reported.
# Where a call finds a captured tensor: by a function of its values, or at a position among them,
# as a whole or as one of a weight's buffers.
_Source = Callable[[Sequence[Any]], Any] | tuple[int, int | None]


class _Untraced(Exception):
    """No trace of a variant is for tensors like these."""


class _Entry(NamedTuple):
    """A trace as it runs. Its values are the leaves of the arguments, and then of the state."""

    program: Program
    views: ResultViews
    captured: list[_Source]
    layout: str  # Of its weights.
    contiguous: set[str]
    strided: frozenset[str]
    disables_grad: bool

    def check(self, values: Sequence[Any], count: int) -> memo.Caller:
        code, given = Unrolled(len(values)), [f"v{number}" for number in range(count)]
        for source in self.captured:
            if callable(source):
                given.append(f"{code.name(source)}(values)")
                continue
            position, buffer = source
            if buffer is not None:
                pack(values[position], self.layout)
            given.append(f"v{position}" + ("" if buffer is None else f"._state.buffers[{buffer}]"))
        code.add(f"return [{', '.join(given)}]")
        select = code.function()
        call = self.views.check(self.program, select(values))
        if self.disables_grad:
            call = torch.no_grad()(call)
        return call if len(given) == count == len(values) else lambda values: call(select(values))


class _Variant:
    """The traces that one guard admits. They differ in the types of their tensors."""

    def __init__(self, guard: Guard, check: Callable[["_Variant", Sequence[Any]], Any]) -> None:
        self.guard, self.call = guard, memo.memoized(partial(check, self))
        self.entries: dict[Hashable, list[_Entry]] = {}


class Guarded(Tracer):
    """Finds the trace that is right for a call, or makes it."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic) -> None:
        super().__init__(function, dynamic)
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._latest: dict[Hashable, _Variant] = {}  # For each set of roots, since layers differ.
        self._traces_in_a_row = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        roots = [self._function]
        structure = split((args, kwargs), leaves, roots)
        told = (self._compares or self._asks) and self._answers(leaves)
        key = structure, told, get_default_dtype(), is_grad_enabled(), _is_any_autocast_enabled()
        who = key, *map(id, roots)
        latest = self._latest.get(who)
        if latest and (result := self._try(latest, leaves, roots)) is not _Untraced:
            return result
        if len(self._latest) >= _CAPACITY:
            self._latest.clear()
        for variant in self._variants.get(key, ()):
            if (result := self._try(variant, leaves, roots)) is not _Untraced:
                self._latest[who] = variant
                return result
        device, traced = self._place(structure, leaves, roots)
        if device == "meta":
            build = partial(self._precompile, structure, leaves, roots)
            return _cache.on_meta(build, partial(self._function, *args, **kwargs))
        traced = traced or self._trace(structure, leaves, roots, devices.target_of(device), device)
        state = [value for value, _ in traced.state.values()]
        told = (self._compares or self._asks) and self._answers(leaves)  # Only a trace finds out.
        key = structure, told, *key[2:]
        variant = self._latest[key, *who[1:]] = self._variant_for(key, traced.guard, roots)
        self._add_entry(variant, self._arguments(structure, leaves), traced, device)
        self._note_trace(latest.guard.change(roots) if latest else None)
        return variant.call(leaves + state)

    def _try(self, variant: _Variant, leaves: list[Any], roots: list[Any]) -> Any:
        try:
            state = variant.guard.state(roots)
        except Exception:  # A look-up that fails is a change too.
            return _Untraced
        try:
            result = variant.call(leaves + state)
        except _Untraced:
            return _Untraced
        self._traces_in_a_row = 0
        return result

    def _check(self, structure: Any, variant: _Variant, values: Sequence[Any]) -> memo.Caller:
        arguments = self._arguments(structure, values)
        strided = strided_among(arguments)
        for entry in variant.entries.get(self._key(arguments, values[len(arguments) :]), ()):
            if entry.strided <= strided and not entry.contiguous & strided:
                return entry.check(values, len(arguments))
        raise _Untraced

    def _key(self, arguments: dict[str, Any], state: Sequence[Any]) -> Hashable:
        device = eager.common_device(self._name, arguments)
        return device, *self._types(arguments).values(), *map(_facts, state)

    def _place(
        self, structure: Any, leaves: list[Any], roots: list[Any]
    ) -> tuple[str, Traced | None]:
        """A call's device. Without tensor arguments it takes a trace to find the state's."""
        if not all(isinstance(leaf, float) for leaf in leaves):
            return eager.common_device(self._name, self._arguments(structure, leaves)), None
        traced = self._trace(structure, leaves, roots, devices.target_of("cpu"), "cpu")
        device = eager.common_device(self._name, _placed(traced))
        return device, traced if device == "cpu" else None

    def _precompile(self, structure: Any, leaves: list[Any], roots: list[Any], to: Target) -> None:
        """torch traces some code, such as `x[0] = 1`, differently on the meta device."""
        artifact_of(self._trace(structure, leaves, roots, to, "cpu").graph, to)

    def _variant_for(self, key: Any, guard: Guard, roots: list[Any]) -> _Variant:
        variants = self._variants.setdefault(key, [])
        for variant in variants:
            if variant.guard.lines == guard.lines and not variant.guard.change(roots):
                return variant
        variants.append(variant := _Variant(guard, partial(self._check, key[0])))
        return variant

    def _add_entry(
        self, variant: _Variant, arguments: dict[str, Any], traced: Traced, device: str
    ) -> None:
        eager.common_device(self._name, arguments | _placed(traced))
        entry = _entry(traced, len(arguments), device)
        key = self._key(arguments, [value for value, _ in traced.state.values()])
        variant.entries.setdefault(key, []).append(entry)

    def _note_trace(self, change: str | None) -> None:
        self._traces_in_a_row += 1
        if self._traces_in_a_row >= _PATIENCE:
            cause = change or "a constant among its arguments, or a size that `dynamic` leaves out,"
            status.slow_path(
                f"{self._name} is compiled again at every call, since {cause} changes. Tensors,"
                " and floats that are arguments, may change freely"
            )


def _facts(value: Any) -> object:
    """All that a trace may have learnt of a tensor or a weight in the function's state."""
    if isinstance(value, Weight):
        return value._key
    if isinstance(value, Tensor) and not arrays.is_wrapper(type(value)):
        return arrays.describe("a tensor that the function reads", value)[1]
    return type(value)


def _placed(traced: Traced) -> dict[str, Any]:
    """The state that must be on the call's device. torch lets a number stay on the host."""
    used = set(map(id, traced.graph.captured))
    return {
        place.label: value
        for value, place in traced.state.values()
        if (id(value.buffers[0]) in used if isinstance(value, Weight) else id(value) in used)
        and value.shape
    }


def _entry(traced: Traced, count: int, device: str) -> _Entry:
    sources: dict[int, tuple[int, int | None]] = {}
    for position, (value, _) in enumerate(traced.state.values(), count):
        if isinstance(value, Weight):
            sources |= {id(buffer): (position, n) for n, buffer in enumerate(value.buffers)}
        else:
            sources[id(value)] = position, None

    def source(array: Any) -> _Source:
        is_astray = isinstance(array, Tensor) and not array.dim() and str(array.device) != device
        if id(array) not in sources:  # A literal, or one that kernmill's own objects hold.
            fixed = array.to(device) if isinstance(array, Tensor) else array
            return lambda values: fixed
        position, _ = found = sources[id(array)]
        return (lambda values: values[position].to(device)) if is_astray else found

    graph, target = traced.graph, devices.target_of(device)
    program = Program(artifact_of(graph, target), device)
    captured, layout = [*map(source, graph.captured)], target.weight_layout
    return _Entry(
        program,
        traced.views,
        captured,
        layout,
        graph.contiguous,
        traced.strided,
        traced.disables_grad,
    )
