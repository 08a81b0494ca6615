"""Reads a spec: a TOML file, a Python file that defines `kernels`, or the same as a dictionary."""

import codecs
import importlib
import inspect
import keyword
import os
import re
import runpy
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from kernmill.compiler import type_syntax
from kernmill.compiler.function import Function, op_function, parameter, positional_count
from kernmill.compiler.specs import OPS, Op, public_ops
from kernmill.errors import ArgumentError, SpecError, UnsupportedError, _unknown
from kernmill.runtime.call import SCALAR_LIMITS
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.library import Library
from kernmill.runtime.manifest import ScalarParameter
from kernmill.targets import Target
from kernmill.templates.symbolic import plain, symbol

Source = str | os.PathLike[str] | Mapping[str, Any]
_ENTRY_NAME = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)
_OWN_KEYS = ("op", "kernel")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_CONSTANT = int | float | str | None


class Spec:
    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ArgumentError(f"spec: expected a path or a dict, got {source!r}")
        self._path = None if isinstance(source, Mapping) else Path(source)
        self._run_file = cache(_run_file)  # Once for all the kernels and targets that name it.
        with self.located():
            document = source if isinstance(source, Mapping) else _read(Path(source))
            if unknown := [key for key in document if key != "kernels"]:
                raise SpecError(_unknown("table", unknown[0], ["kernels"]))
            self._kernels: Any = document.get("kernels")
            if not isinstance(self._kernels, Mapping) or not self._kernels:
                raise SpecError("expected at least one [kernels.NAME] table")

    @contextmanager
    def located(self, entry: str | None = None) -> Iterator[None]:
        """Errors inside name the file and the kernel."""
        place = "".join(f"{part}: " for part in (self._path, entry and f"kernels.{entry}") if part)
        try:
            yield
        except (SpecError, ArgumentError) as why:
            raise SpecError(f"{place}{why}") from why.__cause__
        except UnsupportedError as why:
            raise UnsupportedError(f"{place}{why}") from None

    def functions(self, target: Target) -> list[Function]:
        found = []
        for name, table in self._kernels.items():
            with self.located(name):
                found.append(self._function(name, table, target))
        return found

    def _function(self, name: str, table: Any, target: Target) -> Function:
        valid = isinstance(name, str) and _ENTRY_NAME.fullmatch(name)
        if not valid or keyword.iskeyword(name) or hasattr(Library, name):
            raise SpecError(
                "expected a name of letters, digits and underscores that is no Python keyword,"
                " nor target, entries or pack"
            )
        if not isinstance(table, Mapping) or "op" not in table:
            raise SpecError('expected a table with a key such as op = "linear"')
        what, kernel = self._resolve(table["op"]), table.get("kernel")
        signature = what.signature if isinstance(what, Op) else inspect.signature(what)
        formals = {key: p for key, p in signature.parameters.items() if p.kind not in _VARIADIC}
        args = {key: formal.default for key, formal in formals.items()}
        for key, value in table.items():
            if key not in (*formals, *_OWN_KEYS):
                raise SpecError(_unknown("key", key, [*formals, *_OWN_KEYS]))
            if key not in _OWN_KEYS:
                args[key] = _value(what, key, value)
        if missing := [key for key, value in args.items() if value is inspect.Parameter.empty]:
            raise SpecError(f"expected a type or value for {', '.join(missing)}, got none")
        if isinstance(what, Op):
            return _op_entry(what, args, target, name, kernel)

        # A default that a manifest cannot hold, such as a dtype, is left to the function.
        args = {k: v for k, v in args.items() if k in table or isinstance(v, _CONSTANT)}
        for key, value in args.items():  # A run-time scalar keeps the function's default.
            if isinstance(value, ScalarParameter) and type(formals[key].default) in (int, float):
                args[key] = ScalarParameter(key, value.type, formals[key].default)
        parameters = tuple(parameter(key, value, target) for key, value in args.items())
        kept = signature.replace(parameters=[formals[key] for key in args])

        def body(*values: Any) -> Any:
            bound = signature.bind_partial()
            bound.arguments.update(zip(args, values, strict=True))
            return what(*bound.args, **bound.kwargs)

        return Function(name, parameters, positional_count(kept), body, kernel)

    def _resolve(self, reference: Any) -> Op | Callable[..., Any]:
        if callable(reference):
            own = getattr(reference, "__module__", None) == "kernmill.ops"
            return OPS[reference.__name__] if own else reference
        place, _, name = str(reference).strip().rpartition(":")
        if not place:
            if name not in OPS:
                raise SpecError(f'op: {_unknown("op", name, public_ops())}, or "file.py:function"')
            return OPS[name]
        if place.endswith(".py"):
            names = self._run_file((self._path.parent if self._path else Path()) / place)
        else:
            try:
                names = vars(importlib.import_module(place))
            except ImportError as why:
                raise SpecError(f"op: cannot import {place}: {why}") from why
        if not callable(names.get(name)):
            functions = (key for key, value in names.items() if inspect.isfunction(value))
            raise SpecError(f"op: {place}: {_unknown('function', name, functions)}")
        return self._resolve(names[name])


def _read(path: Path) -> Mapping[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as why:
        raise SpecError(f"cannot be read: {why.strerror}") from None
    if path.suffix == ".py":
        return {"kernels": _run_file(path).get("kernels")}
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes.
    try:
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (UnicodeError, tomllib.TOMLDecodeError) as why:
        raise SpecError(f"is not valid TOML: {why}") from None


def _run_file(path: Path) -> Mapping[str, Any]:
    sys.path.insert(0, str(path.parent))
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except Exception as why:
        raise SpecError(f"cannot run {path}: {type(why).__name__}: {why}") from why
    finally:
        sys.path.remove(str(path.parent))


def _value(what: Op | Callable[..., Any], key: str, value: Any) -> Any:
    """A key's type, run-time scalar or constant."""
    op = what if isinstance(what, Op) else None
    try:
        if isinstance(value, Mapping):
            return type_syntax.weight_type(value)
        if (op and key in (*op.types, *op.outputs)) or (isinstance(value, str) and "[" in value):
            return type_syntax.tensor_type(value)
        dtype = type_syntax.dtype_name(value) if isinstance(value, str) else ""
        scalar = op.scalars.get(key) if op else None
        if (scalar and dtype == scalar.type) or (op is None and dtype in ("f32", "i32")):
            return ScalarParameter(key, str(dtype))
        if scalar:
            kinds = (int,) if scalar.type == "i32" else (int, float)
            limit = SCALAR_LIMITS[scalar.type]
            if type(value) not in kinds or not (0 if scalar.positive else -limit) < value <= limit:
                number = "a positive number" if scalar.positive else "a number"
                raise SpecError(
                    f'expected {number} of type {scalar.type}, or "{scalar.type}", got {value!r}'
                )
        if not isinstance(value, _CONSTANT):
            raise SpecError(f"expected a type, a number, a string or a boolean, got {value!r}")
    except (SpecError, ArgumentError) as why:
        raise SpecError(f"{key}: {why}") from None
    return value


def _op_entry(
    op: Op, args: dict[str, Any], target: Target, name: str, kernel: str | None
) -> Function:
    def symbolic(value: Any) -> Any:
        if not isinstance(value, TensorType):
            return value
        shape = tuple(symbol(n) if isinstance(n, str) else n for n in value.shape)
        return TensorType(value.dtype, shape)

    found = op.infer({key: symbolic(value) for key, value in args.items()})
    for key, out in found.results.items():
        if key in op.outputs and args[key] is None:
            shape = tuple(n if isinstance(plain(n), int) else str(n) for n in out.shape)
            args[key] = TensorType(out.dtype, shape)
    for key, scalar in op.scalars.items():  # Naming its type leaves a scalar its usual default.
        default = op.signature.parameters[key].default
        has_default = scalar.default or default not in (None, inspect.Parameter.empty)
        if isinstance(args[key], ScalarParameter) and has_default:
            args[key] = default
    return op_function(op, args, found.sizes, target, name, kernel)
