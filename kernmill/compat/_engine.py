"""An engine's adapters: what they are called, what they run on, and their place in `torch.ops`."""

import importlib
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from kernmill.compat._arguments import explained
from kernmill.runtime import gradients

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


class Engine:
    def __init__(self, title: str, package: str, namespace: str) -> None:
        self.title, self._package, self._namespace = title, package, namespace
        self.adapters: dict[str, Adapter] = {}
        self.left_out: dict[str, str] = {}  # Upstream's names without an adapter, and why.
        self._libraries: dict[str, torch.library.Library] = {}

    def __call__(
        self,
        *uses: str,
        writes: str = "",
        namespace: str | None = None,
        note: str = "",
        fake: Callable[..., Any] | None = None,
        schema: str | None = None,
        view: Callable[..., torch.Tensor] | None = None,
        composite: bool = False,
    ) -> Callable[[_Function], _Function]:
        """Make a function an adapter. Its annotations are its schema, unless `schema` is given.

        `uses` are the functions of kernmill that it calls, and `writes` the arguments that it
        changes, separated by spaces. `note` tells users where it differs from upstream or chooses
        for it. `fake` gives its results' shapes, if the function itself cannot be traced. If its
        last result is a view of another, `view` makes that from the other results and the
        arguments, and `fake` leaves it out. torch traces into a `composite` one, which may
        therefore return its arguments.
        """

        def add(function: _Function) -> _Function:
            home, written = namespace or self._namespace, tuple(writes.split())
            adapter = Adapter(function, home, uses, written, note, fake, schema, view, composite)
            self.adapters[function.__name__] = adapter
            return function

        return add

    def functions(self) -> dict[str, Callable[..., Any]]:
        """All adapters by name, from the modules of the engine's package."""
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return {name: explained(name, own.function) for name, own in self.adapters.items()}

    def register(self) -> list[str]:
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
                _define(library, name, adapter)
        return sorted(self._libraries)


def _schema(adapter: Adapter) -> str:
    infer = torch.library.infer_schema
    return adapter.schema or infer(adapter.function, mutates_args=adapter.writes)


def _define(library: torch.library.Library, name: str, adapter: Adapter) -> None:
    function, schema = explained(name, adapter.function), _schema(adapter)
    if view := adapter.view:
        # A custom op's results may not alias, so the view is taken outside, where torch sees it.
        shorter, whole = schema.removesuffix(", Tensor)") + ")", function
        _define_op(library, f"_{name}{shorter}", lambda *args: whole(*args)[:-1], adapter.fake)
        op = getattr(getattr(torch.ops, adapter.namespace), f"_{name}")

        def with_view(*args: Any) -> tuple[torch.Tensor, ...]:
            results = op(*args)
            return *results, view(results, args)

        function = with_view
    if view or adapter.composite:
        library.impl(library.define(name + schema), function, "CompositeImplicitAutograd")
    else:
        fake = adapter.fake or (_nothing if schema.endswith("-> ()") else adapter.function)
        _define_op(library, name + schema, function, fake)


def _define_op(library: torch.library.Library, schema: str, function: Any, fake: Any) -> None:
    name = library.define(schema)
    gradients.register(library, name, function)
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


vllm = Engine("vLLM", "kernmill.compat.vllm", "_C")
sglang = Engine("SGLang", "kernmill.compat.sglang", "sgl_kernel")
