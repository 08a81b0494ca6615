"""`kernmill.jit`: a function or module as one artifact."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kernmill import _cache, _eager, ops  # noqa: F401  (ops registers what traces are made of)
from kernmill.compiler import opaque, type_syntax
from kernmill.compiler.function import Function, parameter
from kernmill.errors import ArgumentError, SpecError, _unknown
from kernmill.runtime import arrays, devices, forks, memo
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.runtime.manifest import ScalarParameter
from kernmill.runtime.program import Program
from kernmill.runtime.weight import Weight
from kernmill.targets import Target

if TYPE_CHECKING:
    from kernmill.compiler.graph import Graph

Dynamic = Mapping[str, Mapping[int, str]]
_LEAF = "leaf"


def jit(
    function: Callable[..., Any] | None = None, *, dynamic: Dynamic | None = None
) -> Callable[..., Any]:
    """Compile a function or module, at its first call, into one artifact. Also a decorator.

    Sizes are static unless `dynamic` names them: {"x": {0: "tokens"}}. Tensors, weights and floats,
    also inside lists, tuples and dicts, are run-time arguments, and so are a module's parameters.
    Any other argument is a constant: each new value compiles again.
    """
    if function is None:
        return functools.partial(jit, dynamic=dynamic)
    compiled = _Compiled(function, {} if dynamic is None else dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        if opaque.is_tracing():  # Inside another compiled function.
            return function(*args, **kwargs)
        return compiled(args, kwargs)

    return functools.wraps(compiled.forward)(call)


def _split(value: Any, leaves: list[Any]) -> Any:
    """Move the run-time values to `leaves`. What is left says how to put them back."""
    if isinstance(value, torch.Tensor | Weight | float):
        leaves.append(value)
        return _LEAF
    kind = type(value)
    if isinstance(value, list | tuple):
        return kind, tuple([_split(item, leaves) for item in value])
    if kind is dict:
        return kind, tuple([(key, _split(item, leaves)) for key, item in value.items()])
    if arrays.family_of_type(kind):
        leaves.append(value)
        return _LEAF
    return None, (kind, value)


def _join(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        return next(leaves)
    kind, items = structure
    if kind is None:
        return items[1]
    if kind is dict:
        return {key: _join(item, leaves) for key, item in items}
    values = [_join(item, leaves) for item in items]
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _paths(structure: Any, path: str) -> Iterator[str]:
    """A name for each leaf, such as "layers[0].qkv"."""
    if structure is _LEAF:
        yield path
        return
    kind, items = structure
    if hasattr(kind, "_fields"):
        for field, item in zip(kind._fields, items, strict=True):
            yield from _paths(item, f"{path}.{field}")
    elif kind is not None:
        for key, item in items if kind is dict else enumerate(items):
            yield from _paths(item, f"{path}[{key!r}]")


def _checked(dynamic: Dynamic, signature: inspect.Signature) -> Dynamic:
    if not isinstance(dynamic, Mapping):
        raise SpecError(f"dynamic: expected {{argument: {{axis: name}}}}, got {dynamic!r}")
    checked = {}
    for name, axes in dynamic.items():
        if name not in signature.parameters:
            raise SpecError(f"dynamic: {_unknown('argument', name, signature.parameters)}")
        if not isinstance(axes, Mapping) or not all(type(axis) is int for axis in axes):
            raise SpecError(f"dynamic: {name}: expected {{axis: name}}, got {axes!r}")
        try:
            checked[name] = {axis: type_syntax.size_name(size) for axis, size in axes.items()}
        except SpecError:
            raise SpecError(f"dynamic: {name}: expected words as names, got {axes!r}") from None
    return checked


class _Compiled:
    def __init__(self, function: Callable[..., Any], dynamic: Dynamic) -> None:
        if not callable(function):
            raise ArgumentError(f"function: expected a function or a module, got {function!r}")
        self._function = function
        self.forward = function.forward if isinstance(function, torch.nn.Module) else function
        self._signature = inspect.signature(self.forward)
        label = getattr(function, "__name__", type(function).__name__)
        self._name = re.sub(r"\W", "", label, flags=re.ASCII)[:100] or "function"
        self._dynamic = _checked(dynamic, self._signature)
        self._state_lock = forks.lock()  # A trace puts stand-ins into the module for a while.
        self._callers: dict[Hashable, memo.Caller] = {}
        self._programs: dict[Hashable, tuple[Program, list[Any]]] = {}

    @functools.cached_property
    def _state(self) -> list[tuple[str, dict[str, Any], str]]:
        """Where a module keeps its tensors and weights, which are read anew at every call."""
        owner = getattr(self.forward, "__self__", None)
        modules = owner.named_modules(prefix="self") if isinstance(owner, torch.nn.Module) else ()
        return [
            (f"{path}.{key}", table, key)
            for path, module in modules
            for table in (module._parameters, module._buffers, vars(module))
            for key, value in table.items()
            if isinstance(value, torch.Tensor | Weight)
        ]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        structure = _split((args, kwargs), leaves)
        with self._state_lock:
            leaves += [table[key] for _, table, key in self._state]
        try:
            caller = self._callers.get(structure)
        except TypeError as why:
            raise ArgumentError(
                f"{self._name}: expected tensors, weights, numbers, constants, and lists, tuples"
                f" and dicts of those, got an {why}"
            ) from None
        if caller is None:
            caller = memo.memoized(functools.partial(self._check, structure))
            self._callers[structure] = caller
        return caller(leaves)

    def _check(self, structure: Any, leaves: Sequence[Any]) -> memo.Caller:
        names = [*self._names(structure), *(name for name, _, _ in self._state)]
        values = dict(zip(names, leaves, strict=True))
        device = _eager.common_device(self._name, values)
        types = {name: self._type_of(name, value) for name, value in values.items()}
        if device == "meta":
            return functools.partial(self._on_meta, structure, types)
        key = structure, tuple(types.values()), device
        if key not in self._programs:
            is_torch = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
            place, target = device if is_torch else "cpu", devices.target_of(device)
            artifact, captured = self._artifact(structure, types, target, place)
            captured = [tensor if tensor.dim() else tensor.to(place) for tensor in captured]
            self._programs[key] = Program(artifact, device), captured
        program, captured = self._programs[key]
        if not captured:
            return program.check(self._name, leaves)
        call = program.check(self._name, [*leaves, *captured])
        return lambda values: call([*values, *captured])

    def _names(self, structure: Any) -> Iterator[str]:
        (_, args), (_, kwargs) = structure[1]
        try:
            self._signature.bind(*args, **dict(kwargs))
        except TypeError as why:
            raise ArgumentError(f"{self._name}: {why}") from None
        formals = self._signature.parameters
        for name, given in self._signature.bind_partial(*args).arguments.items():
            variadic = formals[name].kind is inspect.Parameter.VAR_POSITIONAL
            yield from _paths((tuple, given) if variadic else given, name)
        for name, given in kwargs:
            yield from _paths(given, name if name in formals else f"{[*formals][-1]}[{name!r}]")

    def _type_of(self, name: str, value: Any) -> Any:
        if isinstance(value, float):
            return ScalarParameter(name, "f32")
        if isinstance(value, Weight):
            return value._type
        facts = arrays.describe(name, value)[1]
        if facts.dtype not in DTYPES:
            raise ArgumentError(
                f"{self._name}: {name}: expected one of {', '.join(DTYPES)}, got {facts.dtype}"
            )
        shape: list[int | str] = list(facts.shape)
        for axis, size in self._dynamic.get(re.split(r"[.\[]", name)[0], {}).items():
            if not -len(shape) <= axis < len(shape):
                raise ArgumentError(
                    f"{self._name}: {name}: expected an axis {axis}, which `dynamic` names,"
                    f" got shape {list(facts.shape)}"
                )
            shape[axis] = size
        return TensorType(facts.dtype, tuple(shape))

    def _body(self, structure: Any, *values: Any) -> Any:
        remaining = iter(values)
        args, kwargs = _join(structure, remaining)
        with self._state_lock:
            originals = [table[key] for _, table, key in self._state]
            try:
                for _, table, key in self._state:
                    table[key] = next(remaining)
                return self._function(*args, **kwargs)
            finally:
                for (_, table, key), original in zip(self._state, originals, strict=True):
                    table[key] = original

    def _artifact(
        self, structure: Any, types: dict[str, Any], target: Target, device: str
    ) -> tuple[Artifact, list[Any]]:
        """The key is the trace itself, so an edited helper or closure is never served stale."""
        graph = self._graph(structure, types, target, device)
        return artifact_of(graph, target), graph.captured

    def _graph(self, structure: Any, types: dict[str, Any], target: Target, device: str) -> "Graph":
        from kernmill.compiler.read import read
        from kernmill.compiler.trace import trace

        parameters = tuple(parameter(name, kind, target) for name, kind in types.items())
        body = functools.partial(self._body, structure)
        function = Function(self._name, parameters, len(parameters), body)
        return read(function, trace(function, target, device))

    def _on_meta(self, structure: Any, types: dict[str, Any], leaves: Sequence[Any]) -> Any:
        build = functools.partial(self._precompile, structure, types)
        return _cache.on_meta(build, functools.partial(self._body, structure, *leaves))

    def _precompile(self, structure: Any, types: dict[str, Any], target: Target) -> None:
        try:  # torch traces some code, such as `x[0] = 1`, differently on the meta device.
            self._artifact(structure, types, target, "cpu")
        except SpecError:  # The closure's tensors are meta too.
            self._artifact(structure, types, target, "meta")


def artifact_of(graph: "Graph", target: Target) -> Artifact:
    return _cache.fetch(graph.name, str(graph), target, lambda: build(graph, target))


def build(graph: "Graph", target: Target) -> Artifact:
    from kernmill.compiler.pipeline import back_end
    from kernmill.compiler.select import select

    return back_end([select(graph, target)], target)
