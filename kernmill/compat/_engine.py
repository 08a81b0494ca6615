"""An engine's adapters: what they are called, what they run on, and their place in `torch.ops`."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from kernmill.compat._arguments import explain
from kernmill.runtime.call import gradients

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Adapter(NamedTuple):
    function: Callable[..., Any]
    namespace: str
    uses: tuple[str, ...]
    writes: tuple[str, ...]
    note: str
    fake: Callable[..., Any] | None
    schema: str | None
    view: Callable[..., torch.Tensor] | None
    composite: bool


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


class Engine:
    def __init__(self, title: str, package: str, namespace: str, upstream: Upstream) -> None:
        self.title, self._package, self._namespace = title, package, namespace
        self._upstream = upstream
        self.adapters: dict[str, Adapter] = {}
        self.left_out: dict[str, str] = {}  # Upstream's names without an adapter, and why.
        self.keywords: dict[str, dict[str, str]] = {}  # Its names for arguments, by ours.
        self._libraries: dict[str, torch.library.Library] = {}

    def __call__(
        self,
        *uses: str,
        writes: str = "",
        also: str = "",
        namespace: str | None = None,
        note: str = "",
        fake: Callable[..., Any] | None = None,
        schema: str | None = None,
        view: Callable[..., torch.Tensor] | None = None,
        composite: bool = False,
    ) -> Callable[[_Function], _Function]:
        """Make a function an adapter. Its annotations are its schema, unless `schema` is given.

        `uses` are the functions of kernmill that it calls, and `writes` the arguments that it
        changes, separated by spaces. `also` has its further names. `note` tells users where it
        differs from upstream or chooses for it. `fake` gives its results' shapes, if the function
        itself cannot be traced. If its last result is a view of another, `view` makes that from
        the other results and the arguments, and `fake` leaves it out. torch traces into a
        `composite` one, which may therefore return its arguments.
        """

        def add(function: _Function) -> _Function:
            home, written = namespace or self._namespace, tuple(writes.split())
            adapter = Adapter(function, home, uses, written, note, fake, schema, view, composite)
            self.adapters |= dict.fromkeys([function.__name__, *also.split()], adapter)
            return function

        return add

    def leave_out(self, why: str, names: str) -> None:
        self.left_out |= dict.fromkeys(names.split(), why)

    def functions(self) -> dict[str, Callable[..., Any]]:
        """All adapters by name, from the modules of the engine's package."""
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return {name: _guarded(name, own) for name, own in self.adapters.items()}

    def register(self) -> list[str]:
        if not self._libraries and (conflict := self._upstream.conflict()):
            warnings.warn(f"{conflict}, so torch.ops is left as it is", stacklevel=3)
            return []
        for namespace in sorted({a.namespace for a in self.adapters.values()} - {*self._libraries}):
            own = {name: a for name, a in self.adapters.items() if a.namespace == namespace}
            if taken := [name for name in own if hasattr(getattr(torch.ops, namespace), name)]:
                warnings.warn(
                    f"torch.ops.{namespace} already has {taken[0]}, so it is left as it is",
                    stacklevel=3,
                )
                continue
            library = self._libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
            for name, adapter in own.items():
                _define(library, name, adapter, self.keywords.get(name, {}))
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
    schema = adapter.schema or torch.library.infer_schema(adapter.function, mutates_args=writes)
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


vllm = Engine("vLLM", "kernmill.compat.vllm", "_C", Upstream("vllm", ("_C", "_moe_C"), "0.16."))
sglang = Engine(
    "SGLang", "kernmill.compat.sglang", "sgl_kernel", Upstream("sgl_kernel", ("common_ops",))
)
