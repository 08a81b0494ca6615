"""Reads a spec: a TOML file, a Python file that defines `kernels`, or the same as a dictionary."""

import importlib
import inspect
import keyword
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, get_args

from kernmill.compiler.frontend import spec_source, type_syntax
from kernmill.compiler.frontend.function import Function, op_function, parameter, positional_count
from kernmill.compiler.specs import OPS, Op, public_ops
from kernmill.compiler.specs.spec import Scalar
from kernmill.errors import ArgumentError, SpecError, UnsupportedError, _unknown
from kernmill.runtime.artifact.manifest import ScalarParameter
from kernmill.runtime.call.check import SCALAR_LIMITS
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.runtime.library import Library
from kernmill.runtime.weights.formats import FORMATS
from kernmill.targets import Target
from kernmill.templates import KERNELS
from kernmill.templates.symbolic import plain, symbol

MAX_KERNELS = 4096
Source = str | os.PathLike[str] | Mapping[str, Any]
_ENTRY_NAME = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)
_OWN_KEYS = ("op", "kernel")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_CONSTANT = int | float | str | None
# The options of kernmill's ops that name a dtype or a format.
_SPELLED: dict[str, Any] = {"out_dtype": DTYPES, "format": FORMATS, "act_quant": FORMATS}


class Spec:
    def __init__(self, source: Source) -> None:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise ArgumentError(f"spec: expected a path or a dict, got {source!r}")
        self._path = None if isinstance(source, Mapping) else Path(source)
        self._run_file = cache(spec_source.run)  # Once, however many kernels name it.
        with self.located():
            document = source if isinstance(source, Mapping) else spec_source.read(Path(source))
            if unknown := [key for key in document if key != "kernels"]:
                hint = ". Targets are given with --target" * ("target" in str(unknown[0]).lower())
                raise SpecError(_unknown("table", unknown[0], ["kernels"]) + hint)
            self._kernels: Any = document.get("kernels")
            if not isinstance(self._kernels, Mapping) or not self._kernels:
                raise SpecError("expected at least one [kernels.NAME] table")
            if (count := len(self._kernels)) > MAX_KERNELS:
                raise SpecError(f"expected at most {MAX_KERNELS} kernels, got {count}")
        self._check_names()

    def _check_names(self) -> None:
        """They become attributes of a `Library`, symbols of MLIR, and folders of `--emit`."""
        seen: dict[str, str] = {}
        for name in self._kernels:
            valid = isinstance(name, str) and _ENTRY_NAME.fullmatch(name)
            if not valid or keyword.iskeyword(name) or name in dir(Library):
                with self.located(name if valid else repr(name)):
                    raise SpecError(
                        "expected a name of letters, digits and underscores, in ASCII and up to 100"
                        " long, that starts with a letter and is no Python keyword, nor target,"
                        " entries or pack"
                    )
            if (twin := seen.setdefault(name.lower(), name)) != name:
                warnings.warn(
                    f"the kernels {twin} and {name} differ only by case: they are two entries,"
                    " but share a folder of --emit on a file system that ignores case",
                    stacklevel=4,
                )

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
        if not isinstance(table, Mapping) or "op" not in table:
            near = [key for key in table if _is_like_op(key)] if isinstance(table, Mapping) else []
            found = f", got the key {near[0]!r}: did you mean 'op'?" if near else ""
            raise SpecError(f'expected a table with a key such as op = "linear"{found}')
        what = self._resolve(table["op"])
        signature = _signature(what)
        formals = {key: p for key, p in signature.parameters.items() if p.kind not in _VARIADIC}
        args, kernel = {key: formal.default for key, formal in formals.items()}, None
        for key, value in table.items():
            if key not in (*formals, *_OWN_KEYS):
                raise SpecError(_unknown("key", key, dict.fromkeys([*formals, *_OWN_KEYS])))
            if key == "kernel" and value in _kernel_names():
                kernel = value
            elif key in formals and key != "op":  # A function may have a `kernel` of its own.
                args[key] = _value(what, key, value)
            elif key == "kernel" and value is not None:
                raise SpecError(f"kernel: {_unknown('kernel', value, _kernel_names(what))}")
        if args.get("op") is inspect.Parameter.empty:
            raise SpecError("op: the function has a parameter of this name too: rename it")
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
        place, _, name = map(str.strip, str(reference).rpartition(":"))
        if not place:
            if name not in OPS:
                raise SpecError(f'op: {_unknown("op", name, public_ops())}, or "file.py:function"')
            return OPS[name]
        if place.lower().endswith(".py"):
            names = self._run_file((self._path.parent if self._path else Path()) / place)
        else:
            try:
                names = vars(importlib.import_module(place))
            except Exception as why:
                raise SpecError(f"op: cannot import {place}: {why}") from why
        if not callable(names.get(name)):
            functions = (key for key, value in names.items() if inspect.isfunction(value))
            raise SpecError(f"op: {place}: {_unknown('function', name, functions)}")
        return self._resolve(names[name])


def _is_like_op(key: object) -> bool:
    word = str(key).strip().lower()
    return word.startswith(("op", "oop")) or word == "po"


def _signature(what: Op | Callable[..., Any]) -> inspect.Signature:
    try:
        return what.signature if isinstance(what, Op) else inspect.signature(what)
    except ValueError:
        raise SpecError(f"op: {what!r} has no signature: call it from a function") from None


def _kernel_names(what: object = None) -> list[str]:
    """Those of an op, or else of any. `select` finds out whether one serves a call."""
    kernels = [k for k in KERNELS if not isinstance(what, Op) or k.op == what.name]
    return [*dict.fromkeys(kernel.name for kernel in kernels), "generated"]


def _value(what: Op | Callable[..., Any], key: str, value: Any) -> Any:
    """A key's type, run-time scalar or constant."""
    is_op = isinstance(what, Op)
    try:
        if isinstance(what, Op) and key in what.scalars:
            return _scalar(key, what.scalars[key], value)
        if isinstance(what, Op) and key not in (*what.types, *what.outputs):
            return _option(what, key, value)
        if isinstance(value, Mapping):
            return type_syntax.weight_type(value)
        if is_op or (isinstance(value, str) and "[" in value):
            return type_syntax.tensor_type(value)
        if isinstance(value, str) and type_syntax.dtype_name(value) in SCALAR_LIMITS:
            return ScalarParameter(key, type_syntax.known_dtype(value))
        if not isinstance(value, _CONSTANT) or value != value:  # No call could repeat a NaN.
            raise SpecError(f"expected a type, a number, a string or a boolean, got {value!r}")
    except (SpecError, ArgumentError) as why:
        raise SpecError(f"{key}: {why}") from None
    return value


def _scalar(key: str, scalar: Scalar, value: Any) -> Any:
    if type_syntax.dtype_name(value) == scalar.type:
        return ScalarParameter(key, scalar.type)
    kinds, limit = (int,) if scalar.type == "i32" else (int, float), SCALAR_LIMITS[scalar.type]
    if type(value) not in kinds or not (0 if scalar.positive else -limit) < value <= limit:
        number = "a positive number" if scalar.positive else "a number"
        raise SpecError(
            f'expected {number} of type {scalar.type}, or "{scalar.type}", got {value!r}'
        )
    return value


def _option(op: Op, key: str, value: Any) -> Any:
    if key in _SPELLED and op.definition.__module__.startswith("kernmill."):
        value = type_syntax.choice(value, _SPELLED[key])
    annotation = op.signature.parameters[key].annotation
    kinds = get_args(annotation) or (annotation,)
    if not isinstance(value, kinds) or (isinstance(value, int) and abs(value) >= 2**63):
        wanted = {bool: "true or false", int: "an integer", str: "a string"}[kinds[0]]
        raise SpecError(f"expected {wanted}, got {value!r}")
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
