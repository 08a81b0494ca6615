"""The Python state that a trace has met, and the lines of the guard for each kind of value."""

import argparse
import copy
import gc
import os
import pickle
import random
import sys
import threading
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cached_property, partial
from operator import is_
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from kernmill._jit.guard import GuardWriter
from kernmill.runtime.weight import Weight

MISSING: Any = object()
ATOMS = int, float, complex, str, bytes, np.generic

# These packages' globals and objects are taken to hold nothing that a model depends on.
_LIBRARIES = sys.stdlib_module_names | {
    *("kernmill", "torch", "torchgen", "sympy", "mpmath", "numpy", "ml_dtypes"),
    *("optree", "typing_extensions"),
}
_RECORDS = (  # But for these.
    *(torch.nn.Module, argparse.Namespace, UserDict, UserList, ChainMap),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_CONTAINERS = list, tuple, dict, set, deque, MappingProxyType
_COPIED = list, dict, OrderedDict, defaultdict, set, deque
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    SimpleNamespace: ("__dict__",),
    threading.local: ("__dict__",),
    cached_property: ("func",),
}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_SHARED_GENERATORS = {"random": random._inst, "np.random": np.random.mtrand._rand}
_IMMUTABLE_TYPE = 1 << 8
_FEW = 16  # More constants than this in a container are compared at once.


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_followed(scope: dict[str, Any]) -> bool:
    """Whether code with these globals is the function's own. torch keeps modules' hooks in some."""
    module = str(scope.get("__name__"))
    return not is_library(module) or module.startswith("torch.nn.modules.")


def is_library_class(kind: type) -> bool:
    """A class that `exec` or `make_dataclass` made only claims to be from the standard library."""
    is_there = hasattr(sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0])
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or (is_library(kind.__module__) and is_there)


class Place(NamedTuple):
    """How the guard reaches a value, and what messages call it."""

    source: str
    label: str

    def attribute(self, name: str) -> "Place":
        return Place(f"{self.source}.{name}", f"{self.label}.{name}")

    def item(self, key: str) -> "Place":
        """Of a namespace."""
        return Place(f"{self.source}[{key!r}]", f"{self.label}.{key}".lstrip("."))


class _Live(NamedTuple):
    """State that the function can change for real. Both functions deal in lists of values."""

    label: str
    before: list[Any]
    read: Callable[[], list[Any]]
    restore: Callable[[list[Any]], object]


class State:
    """`on_object` is told of each object whose attributes are to be guarded as they are read."""

    def __init__(self, roots: int, on_object: Callable[[Any], None]) -> None:
        self.guard, self._on_object = GuardWriter(roots), on_object
        self.leaves: dict[int, tuple[Any, Place]] = {}  # Tensors and weights. All these are by id.
        self.objects: dict[int, Place] = {}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._copies: dict[int, Any] = {}
        self._copied: list[tuple[str, Any, list[Any]]] = []
        self._live: dict[object, _Live] = {}
        self._generators: list[tuple[str, Any, bytes]] = []
        self._shared_generators = [(n, g, pickle.dumps(g)) for n, g in _SHARED_GENERATORS.items()]
        self._caches: list[Any] = []  # Of `functools`.
        self._functions: dict[CodeType, list[tuple[Any, Place]]] = {}  # Those yet to be called.
        self._entered: set[CodeType] = set()
        self.names = {"__call__"}  # All that occur in the code that has run.
        self.shadowed: set[tuple[int, str]] = set()  # Globals that are there only for the trace.
        self.namespaces: dict[int, tuple[Any, str]] = {}
        self._postponed: list[Callable[[], object]] = []

    def add(self, value: Any, place: Place, *, private: bool = False) -> Any:
        """Guard a value. Gives what the function is to see: if `private`, containers are copies."""
        source, label, kind = *place, type(value)
        if value is None or value is MISSING or issubclass(kind, bool | Enum | ModuleType | type):
            self.guard.is_same(source, value, label)
            if issubclass(kind, ModuleType | type):
                self.add_namespace(value, label)
        elif issubclass(kind, ATOMS):
            self.guard.equals(source, value, label)
        elif kind is FunctionType and value.__module__ == "kernmill.ops":  # They have no state.
            self.guard.is_same(source, value, label)
        elif id(value) in self._seen:
            self.guard.fail_if(f"{source} is not {self._seen[id(value)][1]}", label)
        elif kind in _COPIED and not value:
            is_hooks = kind is OrderedDict and label.endswith("_hooks")  # Which stay dicts.
            self.guard.fail_if(source if is_hooks else f"len({source})", label)
            self._protect(value, label, private)
        else:
            place = Place(self.guard.bind(source, label), label)
            if kind is not MethodType and (kind.__dictoffset__ or not issubclass(kind, tuple)):
                self._seen[id(value)] = value, place.source  # The others' identity means nothing.
            self._add_new(value, place, private)
        return self._copies.get(id(value), value) if private else value

    def _add_new(self, value: Any, place: Place, private: bool) -> None:
        guard, kind = self.guard, type(value)
        if issubclass(kind, torch.Tensor | Weight):  # The memo of calls checks their types.
            self.leaves[id(value)] = value, place
            if isinstance(value, torch.Tensor) and vars(value):
                self._add_items(vars(value), place.attribute("__dict__"), private=False)
            return
        guard.has_type(place.source, kind, place.label)
        is_record = not is_library_class(kind) or issubclass(kind, _RECORDS)
        if is_record:
            self.add_namespace(kind, kind.__name__)
        if issubclass(kind, _CONTAINERS):
            self._add_items(value, place, private)
        if wrapped := next((v for k, v in _WRAPPERS.items() if issubclass(kind, k)), ()):
            for name in wrapped:
                inner = place.attribute(name)
                self.add(getattr(value, name), inner._replace(label=place.label))
        elif is_record and (kind.__dictoffset__ or not issubclass(kind, _CONTAINERS)):
            self.objects[id(value)] = place
            self._on_object(value)
        elif kind is FunctionType:
            self._add_function(value, place)
        elif kind is weakref.ref:
            self.add(value(), Place(f"{place.source}()", place.label))
        elif kind is ContextVar:
            self.add(value.get(None), Place(f"{place.source}.get(None)", place.label))
        elif not issubclass(kind, _CONTAINERS):
            self._add_opaque(value, place)

    def _add_opaque(self, value: Any, place: Place) -> None:
        kind = type(value)
        if isinstance(generator := getattr(value, "__self__", value), _GENERATORS):
            self._generators.append((place.label, generator, pickle.dumps(generator)))
        if hasattr(kind, "cache_clear"):
            self._caches.append(value)
        if isinstance(value, np.ndarray | bytearray):
            self.guard.equals(place.source, value.copy(), place.label)
        elif _is_own_id(value) or not isinstance(value, Hashable):
            self.guard.is_same(place.source, value, place.label, weakly=True)
        else:
            self.guard.equals(place.source, value, place.label)

    def _add_items(self, container: Any, place: Place, private: bool) -> None:
        keys, items = [], list(container)
        if isinstance(container, dict | MappingProxyType):
            keys, items = items, list(container.values())
            self._add_all(keys, place, range(len(keys)), private=False)
            place = Place(f"{place.source}.values()", place.label)
        given = self._add_all(items, place, keys or range(len(items)), private)
        self._protect(container, place.label, private, [*keys, *given])

    def _add_all(
        self, items: list[Any], place: Place, keys: Iterable[Any], private: bool
    ) -> list[Any]:
        (source, label), kinds = place, set(map(type, items))
        if kinds <= {str} or (len(items) > _FEW and all(issubclass(k, ATOMS) for k in kinds)):
            self.guard.fail_if(f"[*{source}] != {self.guard.name(items)}", label)
            return items
        variables = self.guard.unpack(source, len(items), label)
        labels = (f"{label}[{key!r}]" if isinstance(key, ATOMS) else label for key in keys)
        places = map(Place, variables, labels)
        return [self.add(item, at, private=private) for item, at in zip(items, places, strict=True)]

    def _protect(
        self, container: Any, label: str, private: bool, given: Iterable[Any] = ()
    ) -> None:
        if id(container) in self._copies:
            return
        if private and type(container) in _COPIED:
            self._copies[id(container)] = twin = copy.copy(container)
            _refill(twin, list(given))
            self._copied.append((label, container, _contents(twin)))
        elif isinstance(container, _COPIED):
            read, restore = partial(_contents, container), partial(_refill, container)
            self._live.setdefault(id(container), _Live(label, read(), read, restore))

    def _add_function(self, function: Any, place: Place) -> None:
        """By its code, so that a lambda may be made anew for each call."""
        self.guard.is_same(f"{place.source}.__code__", function.__code__, place.label)
        self.guard.is_same(f"{place.source}.__globals__", function.__globals__, place.label)
        if vars(function) and not is_library(function.__globals__.get("__name__")):
            self.add_namespace(function, place.label)
        if function.__code__ in self._entered:
            self._add_closure(function, place)
        else:
            self._functions.setdefault(function.__code__, []).append((function, place))

    def enter(self, code: CodeType) -> None:
        """Some code is about to run for the first time."""
        self._entered.add(code)
        for function, place in self._functions.pop(code, ()):
            self._add_closure(function, place)

    def _add_closure(self, function: Any, place: Place) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self.add(defaults, place.attribute(name))
        for number, name in enumerate(function.__code__.co_freevars):
            cell, source = function.__closure__[number], f"{place.source}.__closure__[{number}]"
            with suppress(ValueError):  # It is still empty.
                self.add_variable(cell, "cell_contents", Place(f"{source}.cell_contents", name))

    def add_variable(self, owner: Any, name: str, place: Place) -> None:
        """An attribute that the function reaches, and so can assign, past any hook."""
        self.add(self.keep(owner, name, place.label), place)

    def keep(self, owner: Any, name: str, label: str) -> Any:
        """Note the present value of an attribute, or of a name in a dict."""
        is_table = isinstance(owner, dict)
        get = owner.get if is_table else partial(getattr, owner)

        def restore(before: list[Any]) -> None:
            if before[0] is MISSING:
                owner.pop(name) if is_table else delattr(owner, name)
            else:
                owner.update({name: before[0]}) if is_table else setattr(owner, name, before[0])

        value = get(name, MISSING)
        live = _Live(label, [value], lambda: [get(name, MISSING)], restore)
        self._live.setdefault((id(owner), name), live)
        return value

    def add_global(self, table: dict[str, Any], name: str, label: str) -> None:
        if (key := (id(table), name)) not in self._live and key not in self.shadowed:
            value, place = self.keep(table, name, label), Place(self.guard.name(table), "")
            if value is MISSING:
                self.guard.fail_if(f"{name!r} in {place.source}", label)
            else:
                self.add(value, place.item(name)._replace(label=label))

    def add_environment_variable(self, name: str) -> None:
        source = f"{self.guard.name(os.environ)}.get({name!r})"
        self.add(os.environ.get(name), Place(source, f"os.environ[{name!r}]"))

    def add_class_attribute(self, kind: type, name: str) -> None:
        if (id(kind), name) not in self._live:
            source = f"getattr({self.guard.name(kind)}, {name!r}, {self.guard.name(MISSING)})"
            self.add_variable(kind, name, Place(source, f"{kind.__name__}.{name}"))

    def add_namespace(self, space: Any, label: str) -> None:
        """No hook sees a read from a module or a class, so all names in the traced code count."""
        for each in space.__mro__ if isinstance(space, type) else [space]:
            if id(each) in self.namespaces or (isinstance(each, type) and is_library_class(each)):
                continue
            self.namespaces[id(each)] = each, label
            self._look_up(each, label, self.names)

    def add_names(self, names: Iterable[str]) -> None:
        new = {name for name in names if name not in self.names}
        self.names |= new
        for space, label in list(self.namespaces.values()):
            self._look_up(space, label, new)

    def _look_up(self, space: Any, label: str, names: set[str]) -> None:
        table = vars(space)
        for name in sorted(name for name in names if name in table):
            if isinstance(space, type):
                self.add_class_attribute(space, name)
            elif not (isinstance(space, ModuleType) and is_library(space.__name__)):
                self.add_global(table, name, f"{label}.{name}")
            elif callable(table[name]) or isinstance(table[name], ModuleType):
                self._postponed.append(partial(self.add_global, table, name, f"{label}.{name}"))

    def undo(self) -> str | None:
        """Take the trace's stand-ins out of live state. Gives something that the trace assigned.

        Other changes stay, since they may be another thread's. The guard finds them.
        """
        for cache in self._caches:
            if _holds_stand_in(gc.get_referents(cache)):
                cache.cache_clear()
        twins = ((label, self._copies[id(original)], was) for label, original, was in self._copied)
        assigned = [label for label, twin, was in twins if not _same(_contents(twin), was)]
        for live in self._live.values():
            if not _same(now := live.read(), live.before) and _holds_stand_in(now):
                live.restore(live.before)
                assigned.append(live.label)
        return next(iter(assigned), None)

    def drawn_from(self) -> str | None:
        """A generator of random numbers that has moved on."""
        known = self._generators + self._shared_generators * ("random" in self.names)
        return next((label for label, g, was in known if pickle.dumps(g) != was), None)

    def guard_grad(self) -> None:
        for value, place in self.leaves.values():
            if isinstance(value, torch.Tensor):
                self.add(value.requires_grad, place.attribute("requires_grad"))

    def finish(self) -> None:
        """Once the tracer is done, which for a while replaces some of the libraries' functions."""
        while self._postponed:
            self._postponed.pop()()
        if not self.names.isdisjoint(("getattr", "hasattr")):  # It may ask for what a tensor lacks.
            for value, place in self.leaves.values():
                if isinstance(value, torch.Tensor) and not vars(value):
                    self.guard.fail_if(f"{place.source}.__dict__", place.label)
        if len(self.objects) > 1:
            ids = ", ".join(
                place.source if _is_own_id(self._seen[key][0]) else f"id({place.source})"
                for key, place in self.objects.items()
            )
            self.guard.fail_if(f"len({{{ids}}}) != {len(self.objects)}", "an object's identity")


def _is_own_id(value: Any) -> bool:
    """Whether a set tells such objects apart by identity, which is quicker than by `id`."""
    kind: Any = type(value)
    return kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        container.update(zip(contents[:half], contents[half:], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _holds_stand_in(values: list[Any]) -> bool:
    found = tree_leaves(values)
    fields = tree_leaves([vars(value) for value in found if type(value).__dictoffset__])
    return any(isinstance(value, FakeTensor | torch.SymInt) for value in found + fields)
