"""From a Python function, and the types of one call's arguments, to an artifact."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kernmill import _cache, ops  # noqa: F401  (ops registers what traces are made of)
from kernmill._jit.arguments import LEAF, parts
from kernmill.compiler.frontend import type_syntax
from kernmill.compiler.frontend.function import Function, parameter
from kernmill.errors import ArgumentError, SpecError, _unknown
from kernmill.runtime import progress
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import ScalarParameter
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.runtime.weight import Weight
from kernmill.targets import Target

if TYPE_CHECKING:
    from kernmill.compiler.graph import Graph

Dynamic = Mapping[str, Mapping[int, str]]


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


class Compiled:
    """Its subclasses say what a trace is valid for."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic) -> None:
        if not callable(function):
            raise ArgumentError(f"function: expected a function or a module, got {function!r}")
        self._function = function
        self.forward = function.forward if isinstance(function, torch.nn.Module) else function
        self._signature = inspect.signature(self.forward)
        label = getattr(function, "__name__", type(function).__name__)
        self._name = re.sub(r"\W", "", label, flags=re.ASCII)[:100] or "function"
        self._dynamic = _checked(dynamic, self._signature)

    def _names(self, structure: Any) -> list[str]:
        """A name for each leaf."""
        return [name for name, part in self._parts(structure) if part is LEAF]

    def _parts(self, structure: Any) -> Iterator[tuple[str, Any]]:
        (_, args), (_, items) = structure[1]
        kwargs = {name: given for name, _, given in items}
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as why:
            raise ArgumentError(f"{self._name}: {why}") from None
        formals = self._signature.parameters
        for name, given in self._signature.bind_partial(*args).arguments.items():
            variadic = formals[name].kind is inspect.Parameter.VAR_POSITIONAL
            yield from parts((tuple, given) if variadic else given, name)
        for name, given in kwargs.items():
            yield from parts(given, name if name in formals else f"{[*formals][-1]}[{name!r}]")

    def _types(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._type_of(name, value) for name, value in values.items()}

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

    def _graph_of(
        self,
        body: Callable[..., Any],
        types: dict[str, Any],
        target: Target,
        device: str,
        strided: Container[str] = (),
    ) -> "Graph":
        from kernmill.compiler.frontend.read import read
        from kernmill.compiler.frontend.trace import trace

        parameters = tuple(parameter(name, kind, target) for name, kind in types.items())
        function = Function(self._name, parameters, len(parameters), body)
        with progress.step(f"tracing {self._name}"):
            return read(function, trace(function, target, device, strided))


def artifact_of(graph: "Graph", target: Target) -> Artifact:
    """The key is the trace itself, so an edited helper or closure is never served stale."""
    dtype = torch.get_default_dtype()  # Which a trace's ops use without naming it.
    description = str(graph) + ("" if dtype is torch.float32 else f"with {dtype}\n")
    description += f"by {graph.kernel}\n" if graph.kernel else ""
    job = partial(build, graph, target)
    return _cache.fetch(graph.name, description, target, job, graph.ops(), graph.parameters)


def build(graph: "Graph", target: Target) -> Artifact:
    from kernmill.compiler.passes.select import select
    from kernmill.compiler.pipeline import back_end

    return back_end([select(graph, target)], target)
