"""Notices when a Python value that a traced function read has changed.

A trace fixes whatever is no argument: globals, closures, defaults and attributes. This finds those
that the function's code names, through the helpers and objects that it reaches.
"""

import operator
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from kernmill.runtime.weight import Weight

MAX_ITEMS = 256  # Of a longer list or dict only the length is watched.
_LIBRARIES = {*sys.stdlib_module_names, "builtins", "kernmill", "numpy", "sympy", "torch"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
_PLAIN = (bool, int, float, str, bytes, type(None))
_ABSENT = object()


class _Slot(NamedTuple):
    label: str
    read: Callable[[], Any]  # Native, since every call of the function calls it.
    items: Any = ()  # If it reads a length: of what.


class Watch:
    def __init__(self, roots: Iterable[Any], unwatched: Container[tuple[int, str]]) -> None:
        """`unwatched` has the id of a dict, and a key, for each value that a call reads anyway."""
        roots, names, count = list(roots), {"forward", "__call__"}, 0
        while count != len(names):  # Code that is reached late may name an early object's member.
            count, walk = len(names), _Walk(names, unwatched)
            walk.visit(roots)
        self._keep([*walk.slots, _Slot("torch's default dtype", torch.get_default_dtype)])

    def _keep(self, slots: list[_Slot]) -> None:
        readers = [slot.read for slot in slots]
        self._seen = slots, readers, list(map(operator.call, readers))

    def changed(self) -> str | None:
        """The name of a value that has changed."""
        slots, readers, values = self._seen
        if all(map(operator.is_, map(operator.call, readers), values)):
            return None
        for slot, before in zip(slots, values, strict=True):  # A length comes before the items.
            if not _same(slot.read(), before):
                return slot.label
        self._keep(slots)
        return None

    def forget_side_effects(self) -> list[str]:
        """Stop watching what the function itself has just changed. Names those given tensors."""
        slots, _, values = self._seen
        kept, stored = [], []
        for slot, before in zip(slots, values, strict=True):
            try:
                now = slot.read()
            except IndexError:
                continue
            if _same(now, before):
                kept.append(slot)
            elif any(isinstance(value, torch.Tensor) for value in (now, *slot.items)):
                stored.append(slot.label)
        self._keep(kept)
        return stored


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # As for `getattr`.
            yield constant


class _Walk:
    def __init__(self, names: set[str], unwatched: Container[tuple[int, str]]) -> None:
        self.slots: list[_Slot] = []
        self._names, self._unwatched = names, unwatched

    def visit(self, roots: list[Any]) -> None:
        pending = [("an argument", root) for root in roots]
        visited: dict[int, Any] = {}
        while pending:
            label, value = pending.pop()
            if id(value) not in visited and not isinstance(value, (*_PLAIN, torch.Tensor, Weight)):
                visited[id(value)] = value
                pending += self._members(label, value)

    def _watched(self, label: str, read: Callable[[], Any]) -> tuple[str, Any]:
        self.slots.append(_Slot(label, read))
        return label, read()

    def _entries(self, table: Any, keys: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for key in keys:
            if key in table and (id(table), key) not in self._unwatched:
                yield self._watched(str(key), partial(table.get, key, _ABSENT))

    def _members(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, MethodType):
            yield from ((label, value.__func__), (label, value.__self__))
        elif isinstance(value, partial):
            yield from ((label, part) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, property):
            yield label, value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield label, value.__func__
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                yield from self._entries(vars(value), sorted(self._names))
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, tuple | list | dict | set):
            yield from self._of_container(label, value)
        else:
            yield from self._of_object(value)

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):
            yield code.co_name, wrapped
        if _is_library(function.__globals__.get("__name__")):
            return
        self._names.update(names := sorted({*_names_in(code)}))
        yield from self._entries(function.__globals__, names)
        yield "a default", (*(function.__defaults__ or ()), function.__kwdefaults__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The name is not bound yet.
                yield name, cell.cell_contents
                self._watched(name, partial(getattr, cell, "cell_contents"))

    def _of_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for base in kind.__mro__:
            if not _is_library(base.__module__):
                yield from self._entries(vars(base), sorted(self._names))
            elif issubclass(base, torch.nn.Module) and base is not torch.nn.Module:
                for name in self._names & vars(base).keys():  # Such as the `eps` of a LayerNorm.
                    if isinstance(method := vars(base)[name], FunctionType):
                        self._names.update(_names_in(method.__code__))

    def _of_container(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, tuple):
            items = value.values() if isinstance(value, dict) else value
            self.slots.append(_Slot(label, value.__len__, items))
        if len(value) > MAX_ITEMS:
            return
        if isinstance(value, dict):
            yield from self._entries(value, list(value))
        elif isinstance(value, list):
            for index in range(len(value)):
                yield self._watched(label, partial(operator.getitem, value, index))
        else:
            yield from ((label, item) for item in value)

    def _of_object(self, value: Any) -> Iterator[tuple[str, Any]]:
        kind, own = type(value), getattr(value, "__dict__", {})
        yield kind.__name__, kind
        if isinstance(value, torch.nn.Module):
            yield from ((kind.__name__, own[table]) for table in _MODULE_TABLES)
        for name in sorted(self._names):
            shared = inspect.getattr_static(kind, name, _ABSENT) if name not in own else None
            if isinstance(shared, MemberDescriptorType) and "__slots__" in dir(kind):
                yield self._watched(name, partial(getattr, value, name, _ABSENT))
            elif name in own:
                yield from self._entries(own, [name])
            elif isinstance(shared, _PLAIN) and own is not None:  # The object may get its own.
                self._watched(name, partial(own.get, name, _ABSENT))
