"""An engine's adapters, and their place in `torch.ops`.

Each public function in the modules of an engine's package is an adapter. Its annotations are its
schema, and its docstring says where it differs from upstream, or chooses for it.
"""

import functools
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from kernmill.compat import _encodings, _gemm, _pinning
from kernmill.compat._arguments import Out, explain
from kernmill.runtime.call import gradients

_OF_BOTH: list[Any] = [_gemm.weight_packed_linear, _gemm.int8_scaled_mm_with_quant]
_OF_BOTH += _encodings.convert_weight_packed, _pinning.init_cpu_threads_env


class Adapter(NamedTuple):
    function: Callable[..., Any]
    schema: str | None = None  # If torch cannot infer it.
    fake: Callable[..., Any] | None = None  # Gives its results' shapes, if it cannot be traced.
    # Makes its last result from the others and the arguments, if it is a view. `fake` omits that.
    view: Callable[..., torch.Tensor] | None = None
    composite: bool = False  # torch traces into it, so it may return its arguments.

    @property
    def writes(self) -> tuple[str, ...]:
        kinds = self.function.__annotations__.items()
        return tuple(name for name, kind in kinds if Out in (kind, *get_args(kind)))


def adapters_in(package: str) -> Iterator[tuple[str, Adapter]]:
    """With those that both engines have."""
    functions = {function.__name__: function for function in _OF_BOTH}
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if inspect.isfunction(value) and value.__module__ == found.name and name[0] != "_":
                functions[name] = value
    return ((name, Adapter(f, **getattr(f, "facts", {}))) for name, f in functions.items())


class Upstream(NamedTuple):
    """An engine's own package."""

    name: str
    extensions: tuple[str, ...]  # How the names of its modules that define the same ops begin.
    release: str = ""  # How its version begins, if others take ops of these names for their own.

    def conflict(self) -> str | None:
        """Why it could not be imported beside the adapters' ops. Finding out imports nothing."""
        if not (spec := importlib.util.find_spec(self.name)):
            return None
        for module in pkgutil.iter_modules(spec.submodule_search_locations or []):
            if module.name.startswith(self.extensions):
                return f"{self.name}.{module.name} is installed, and defines these ops itself"
        for installed in importlib.metadata.distributions(name=self.name):
            if not installed.version.startswith(self.release):
                return f"{self.name} {installed.version} is installed, and expects other schemas"
        return None


@dataclass
class Engine:
    upstream: Upstream
    adapters: dict[str, Adapter]
    namespace: str
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # Ops' names, by other namespaces.
    keywords: Mapping[str, dict[str, str]] = field(default_factory=dict)  # By op: ours -> theirs.
    _libraries: dict[str, torch.library.Library] = field(default_factory=dict)

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {name: _guarded(name, own) for name, own in self.adapters.items()}

    def namespace_of(self, name: str) -> str:
        return next((n for n, ops in self.elsewhere.items() if name in ops.split()), self.namespace)

    def register(self) -> list[str]:
        """Put the adapters under `torch.ops`, and return the namespaces that hold them.

        One that has such ops already is left, with a warning. So are all, if the engine is
        installed and could then not be imported.
        """
        if not self._libraries and (conflict := self.upstream.conflict()):
            warnings.warn(f"{conflict}, so torch.ops is left as it is", stacklevel=2)
            return []
        for namespace in sorted({self.namespace, *self.elsewhere} - {*self._libraries}):
            own = [name for name in self.adapters if self.namespace_of(name) == namespace]
            if taken := [name for name in own if hasattr(getattr(torch.ops, namespace), name)]:
                warnings.warn(
                    f"torch.ops.{namespace} already has {taken[0]}, so it is left as it is",
                    stacklevel=2,
                )
                continue
            library = self._libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
            for name in own:
                _define(library, name, self.adapters[name], self.keywords.get(name, {}))
        return sorted(self._libraries)


def _guarded(name: str, adapter: Adapter) -> Callable[..., Any]:
    """The function that users call. Its errors begin with its name, and it has no gradient."""
    function, parameters = adapter.function, list(inspect.signature(adapter.function).parameters)
    # These two kinds return what they have written.
    writes = () if adapter.composite or "inplace" in parameters else adapter.writes

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            results = function(*args, **kwargs)
        except Exception as why:
            explain(why, name, function, args, kwargs)
            raise
        if (torch.is_grad_enabled() and _may_track(args, kwargs)) or forward_ad._current_level >= 0:
            given = dict(zip(parameters, args, strict=False)) | kwargs
            made = results, [given.get(written) for written in writes]
            _refuse_gradients(name, _tensors(given), _tensors(made))
        return results

    named: Any = call
    named.__name__ = named.__qualname__ = name
    named.__code__ = named.__code__.replace(co_name=name)  # torch.compile counts graphs by code.
    return call


def _may_track(args: Any, kwargs: Any) -> bool:
    return torch.compiler.is_dynamo_compiling() or torch._C._any_requires_grad(*args, **kwargs)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _refuse_gradients(name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
    """The ops do this too, but see no history behind a view as bytes or a repacked weight."""
    gradients.refuse_tangents(name, given)
    gradients.refuse_backward(name, given, made, ())


def _schema(adapter: Adapter, keywords: dict[str, str], writes: tuple[str, ...]) -> str:
    plain = functools.wraps(adapter.function)(lambda: None)  # torch does not see through `Out`.
    hints, own = get_type_hints(adapter.function), inspect.signature(adapter.function)
    formals = [formal.replace(annotation=hints[name]) for name, formal in own.parameters.items()]
    vars(plain)["__signature__"] = own.replace(parameters=formals)
    schema = adapter.schema or torch.library.infer_schema(plain, mutates_args=writes)
    return re.sub(r"(?<= )\w+(?=[,)=])", lambda word: keywords.get(word[0], word[0]), schema)


def _define(
    library: torch.library.Library, name: str, adapter: Adapter, keywords: dict[str, str]
) -> None:
    function, schema = _guarded(name, adapter), _schema(adapter, keywords, adapter.writes)
    fake = adapter.fake or (_nothing if schema.endswith("-> ()") else adapter.function)
    parameters, whole = list(inspect.signature(adapter.function).parameters), function
    # A custom op's results may not alias. So such a result is made outside, where torch sees it.
    if view := adapter.view:
        shorter = schema.removesuffix(", Tensor)") + ")"
        op = _define_op(library, f"_{name}{shorter}", lambda *args: whole(*args)[:-1], fake)

        def function(*args: Any) -> Any:
            results = op(*args)
            return *results, view(results, args)

    elif "inplace" in parameters:
        op = _define_op(library, f"_{name}{_schema(adapter, keywords, ())}", whole, fake)
        at = parameters.index("inplace")

        def function(*args: Any) -> Any:
            result = op(*args[:at], False, *args[at + 1 :])
            return args[0].copy_(result) if args[at] else result

    elif not adapter.composite:
        _define_op(library, name + schema, function, fake)
        return
    _define_composite(library, name + schema, function)


def _define_composite(library: torch.library.Library, schema: str, function: Any) -> None:
    """Only Python's dispatcher knows it as one, or the engine could not register a fake."""
    name = library.define(schema)
    for key in ("Autograd", "CompositeExplicitAutograd"):
        library.impl(name, function, key)
    op = getattr(getattr(torch.ops, library.ns), name).default
    op.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(function)


def _define_op(library: torch.library.Library, schema: str, function: Any, fake: Any) -> Any:
    name = library.define(schema)
    gradients.register(library, name, function)
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
