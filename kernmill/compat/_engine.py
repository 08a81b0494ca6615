"""An engine's adapters: what they are called, what they run on, and their place in `torch.ops`."""

import importlib
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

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
        return {name: adapter.function for name, adapter in self.adapters.items()}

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
                (_define_with_view if adapter.view else _define)(library, name, adapter)
        return sorted(self._libraries)


def _schema(adapter: Adapter) -> str:
    infer = torch.library.infer_schema
    return adapter.schema or infer(adapter.function, mutates_args=adapter.writes)


def _define(library: torch.library.Library, name: str, adapter: Adapter) -> None:
    schema = _schema(adapter)
    library.define(name + schema)
    if adapter.composite:
        library.impl(name, adapter.function, "CompositeImplicitAutograd")
        return
    library.impl(name, adapter.function, "CompositeExplicitAutograd")
    returns_nothing = schema.endswith("-> ()")
    fake = adapter.fake or (_nothing if returns_nothing else adapter.function)
    torch.library.register_fake(f"{adapter.namespace}::{name}", fake, lib=library)


def _define_with_view(library: torch.library.Library, name: str, adapter: Adapter) -> None:
    """A custom op's results may not alias, so the view is taken outside, where torch sees it."""
    function, view, schema = adapter.function, adapter.view, _schema(adapter)
    assert view is not None
    shorter = schema.removesuffix(", Tensor)") + ")"
    inner = adapter._replace(function=lambda *args: function(*args)[:-1], schema=shorter)
    _define(library, f"_{name}", inner)
    op = getattr(getattr(torch.ops, adapter.namespace), f"_{name}")

    def with_view(*args: Any) -> tuple[torch.Tensor, ...]:
        results = op(*args)
        return *results, view(results, args)

    _define(library, name, adapter._replace(function=with_view, schema=schema, composite=True))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


vllm = Engine("vLLM", "kernmill.compat.vllm", "_C")
sglang = Engine("SGLang", "kernmill.compat.sglang", "sgl_kernel")
