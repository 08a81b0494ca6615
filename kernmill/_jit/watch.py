"""Sees what a function reads while it is traced, and keeps it from changing its objects.

The function runs on the live objects, so their types and identities are what eager torch sees. For
that time their classes get hooks for attributes, which act only on the tracing thread. A trace
function tells which code runs, and so which globals and closures matter.
"""

import dis
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from kernmill._jit import outside
from kernmill._jit.guard import differs
from kernmill._jit.questions import SHADOWS
from kernmill._jit.state import ATOMS, MISSING, Place, State, is_followed

_HOOKS = "__getattribute__", "__setattr__", "__delattr__"
_MODULE_TABLES = "_parameters", "_buffers", "_modules"
_MODULE_GETATTR = torch.nn.Module.__getattr__.__code__
_GETENV = type(os.environ).__getitem__.__code__
_GLOBAL_OPS = "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"


class Watch:
    """For one trace."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self.state = State(len(roots), lambda found: self._hook(type(found)))
        self.assigned: str | None = None  # Something that the function has assigned.
        self.compares = False  # Whether its code has an `is` between two variables.
        self.asks_types = False  # Whether its code has `isinstance`, `type` or `is_tensor`.
        self.fetched: str | None = None  # A function by which it has read a clock or a file.
        self._thread: int | None = None  # None while the hooks themselves run.
        self._is_over = False
        self._undo, self._classes = ExitStack(), set[type]()
        self._codes: dict[tuple[int, int], CodeType] = {}
        self._read: dict[tuple[int, str], Any] = {}  # By an object's id and a name.
        self._written: dict[tuple[int, str], Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        try:
            with self._undo:
                if gc.isenabled():  # The callbacks of a collection would pass for the function's.
                    gc.disable()
                    self._undo.callback(gc.enable)
                self._undo.callback(sys.setprofile, sys.getprofile())
                self._thread = threading.get_ident()
                sys.settrace(self._on_call)
                yield
        finally:
            sys.settrace(earlier)
            self._thread, self._is_over = None, True
            self.assigned = self.state.undo() or next(self._changed(), None)

    def add_roots(self, labels: list[str]) -> list[Any]:
        """Gives them as the function is to see them."""
        places = (Place(f"v{number}", label) for number, label in enumerate(labels))
        with self._paused():
            roots = zip(self._roots, places, strict=True)
            return [self.state.add(root, place, private=True) for root, place in roots]

    def add_class(self, kind: type) -> None:
        with self._paused():
            self.state.add_namespace(kind, kind.__name__)

    def forget(self) -> None:
        """Let go of the function's state. torch's tracer leaves cycles that lead here."""
        vars(self.state).clear()
        vars(self).update(_roots=[], _read={}, _written={})

    @contextmanager
    def _paused(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._thread = thread

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._thread is None:
            return
        code, scope = frame.f_code, frame.f_globals
        if code is _GETENV and _asker_is_followed(frame):
            with self._paused():
                self.state.add_environment_variable(frame.f_locals["key"])
        elif (key := (id(code), id(scope))) not in self._codes:
            self._codes[key] = code
            with self._paused():
                self.state.enter(code)
                if is_followed(scope):
                    self._follow(code, scope)
                elif code is torch.is_tensor.__code__:
                    self._shadow(scope, "isinstance")

    def _follow(self, code: CodeType, scope: dict[str, Any]) -> None:
        for previous, instruction in pairwise(dis.get_instructions(code)):
            name = instruction.argval
            if instruction.opname == "IS_OP":
                self.compares |= previous.opname != "LOAD_CONST"
            elif instruction.opname in _GLOBAL_OPS:
                if name in scope or instruction.opname != "LOAD_GLOBAL":
                    self.state.add_global(scope, name, name)
                elif name in SHADOWS:
                    self._shadow(scope, name)
            elif instruction.opname == "IMPORT_NAME" and name in sys.modules:
                self.state.add_namespace(sys.modules[name], name)
        strings = [constant for constant in code.co_consts if type(constant) is str]
        self.state.add_names({code.co_name, *code.co_names, *strings} - {*_HOOKS, "__dict__"})
        if not outside.NAMES.isdisjoint(code.co_names):  # A profile function slows the trace.
            sys.setprofile(self._on_event)

    def _shadow(self, scope: dict[str, Any], builtin: str) -> None:
        self.asks_types, scope[builtin] = True, SHADOWS[builtin]
        self.state.shadowed.add((id(scope), builtin))
        self._undo.callback(scope.pop, builtin, None)

    def _on_event(self, frame: FrameType, event: str, callee: object) -> None:
        if self._thread is not None:
            self.fetched = self.fetched or outside.reader(frame, event, callee)

    def _hook(self, kind: type[Any]) -> None:
        if kind in self._classes or self._is_over:
            return
        self._classes.add(kind)
        get, assign, delete = (_unhooked(kind, name) for name in _HOOKS)

        def is_watched(found: Any) -> bool:
            is_ours = self._thread == threading.get_ident()
            return is_ours and type(found) is kind and id(found) in self.state.objects

        def get_hook(found: Any, name: str) -> Any:
            if not is_watched(found) or sys._getframe(1).f_code is _MODULE_GETATTR:
                return get(found, name)
            return self._get(found, name, get)

        def assign_hook(found: Any, name: str, value: Any) -> None:
            if not is_watched(found) or isinstance(_inherited(kind, name), property):
                assign(found, name, value)
            else:
                getattr(found, name, None)  # So that the old value is known.
                self._written[id(found), name] = value

        def delete_hook(found: Any, name: str) -> None:
            if is_watched(found):
                assign_hook(found, name, MISSING)
            else:
                delete(found, name)

        hooks: Any = get_hook, assign_hook, delete_hook
        for name, hook, original in zip(_HOOKS, hooks, (get, assign, delete), strict=True):
            hook.original = original
            if name in vars(kind):
                self._undo.callback(type.__setattr__, kind, name, vars(kind)[name])
            else:
                self._undo.callback(type.__delattr__, kind, name)
            type.__setattr__(kind, name, hook)

    def _get(self, found: Any, name: str, get: Callable[[Any, str], Any]) -> Any:
        key = id(found), name
        if key not in self._read:
            with self._paused():
                self._read[key] = self._guard_attribute(found, name, get)
        if (value := self._written.get(key, self._read[key])) is not MISSING:
            return value
        if isinstance(inherited := _inherited(type(found), name), cached_property):
            return inherited.func(found)  # Which would otherwise assign the attribute.
        return get(found, name)  # A method, a property, or an AttributeError.

    def _guard_attribute(self, found: Any, name: str, get: Callable[[Any, str], Any]) -> Any:
        """Follows Python's order of look-up, then a module's. Gives the object's own value."""
        state, kind, place = self.state, type(found), self.state.objects[id(found)]
        guard, label, inherited = state.guard, f"{place.label}.{name}", _inherited(kind, name)
        if name == "__class__":
            return kind
        if name == "__reduce_ex__" and kind.__dictoffset__:  # `copy` then reads all attributes.
            state.add(vars(found), place.attribute("__dict__"))
        if isinstance(inherited, property) and isinstance(inherited.fget, FunctionType):
            state.add_class_attribute(kind, name)
            return MISSING
        is_usual = get is object.__getattribute__ and not hasattr(inherited, "__set__")
        if not (is_usual and kind.__dictoffset__):
            source = f"{guard.name(_own_attribute)}({place.source}, {name!r})"
            return state.add(_own_attribute(found, name), Place(source, label), private=True)
        own = vars(found)
        table = Place(guard.bind(f"{place.source}.__dict__", place.label), place.label)
        if name in own:
            return state.add(state.keep(own, name, label), table.item(name), private=True)
        for title in _MODULE_TABLES if isinstance(found, torch.nn.Module) else ():
            if inherited is MISSING and name in own[title]:
                inner = Place(guard.bind(table.item(title).source, label), place.label)
                return state.add(own[title][name], inner.item(name), private=True)
        state.keep(own, name, label)
        guard.fail_if(f"{name!r} in {table.source}", label)
        if inherited is MISSING and isinstance(found, torch.nn.Module):
            for title in _MODULE_TABLES:
                guard.fail_if(f"{name!r} in {table.item(title).source}", label)
        if name not in (*_HOOKS, "__call__", "__getattr__"):  # torch's tracer replaces those two.
            state.add_class_attribute(kind, name)
        return MISSING

    def _changed(self) -> Iterator[str]:
        for (owner, name), value in self._written.items():
            before = self._read[owner, name]
            is_equal = isinstance(value, ATOMS) and not differs(value, before)
            if value is MISSING or not (value is before or is_equal):
                yield f"{self.state.objects[owner].label}.{name}"


def _asker_is_followed(frame: Any) -> bool:
    while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return is_followed(frame.f_globals)


def _inherited(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _unhooked(kind: type, name: str) -> Any:
    method = _inherited(kind, name)
    return getattr(method, "original", method)


def _own_attribute(found: Any, name: str) -> Any:
    """Without the help of `__getattr__`, whose own reads are guarded."""
    kind: Any = type(found)
    try:
        return kind.__getattribute__(found, name)
    except AttributeError:
        return MISSING
