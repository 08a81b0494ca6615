"""Ops as a trace sees them: opaque calls of `torch.ops.kernmill.*`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _get_dispatch_mode, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_int
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kernmill.compiler.frontend import hooks, torch_schema
from kernmill.compiler.specs import Op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import DTYPES, TensorType, short_name
from kernmill.runtime.weight import Weight, pack, parse_descriptor
from kernmill.targets import Target

TARGET: ContextVar[Target | None] = ContextVar("the target being traced for", default=None)
STAND_IN: ContextVar[Callable[[Any], Tensor]] = ContextVar("gives the trace's tensor for an array")
# By op: the names of its arguments, and of its switches. Dynamo cannot always read a signature.
_NAMES: dict[str, tuple[tuple[str, ...], list[str]]] = {}
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_Bind = Callable[[tuple[Any, ...], Mapping[str, Any]], dict[str, Any]]  # All arguments, by name.


def is_tracing() -> bool:
    """Whether this thread is being traced. torch's own flag is also set for all other threads."""
    if is_dynamo_compiling():
        return True
    return _len_torch_dispatch_stack() > 0 and _get_dispatch_mode(_FAKE) is not None


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name].long_name)


def fake(op: Op, chosen: tuple[str, ...]) -> Callable[..., Any]:
    """What stands for an overload in a trace."""
    _NAMES[op.name] = tuple(op.signature.parameters), torch_schema.switches(op)
    defaults = {name: parameter.default for name, parameter in op.signature.parameters.items()}
    return partial(_fake, op, partial(_bind, defaults, torch_schema.overload(op, chosen)[0]))


def call(op: Op, values: tuple[Any, ...]) -> Any:
    """Record an op in the running trace."""
    names, switches = _NAMES[op.name]
    args = dict(zip(names, values, strict=True))
    for name, value in list(args.items()):
        if isinstance(value, Weight) and name in op.quantizable:
            args[name], *args[f"{name}_buffers"] = _buffers(f"{op.name}: {name}", value)
            args[f"{name}_descriptor"] = value.descriptor
        elif isinstance(value, Tensor | np.generic) and name in op.scalars:
            args[name] = value.item()
        elif value is not None and name in op.hooks:
            args[name] = hooks.record(op.name, name, value, values[0])
    chosen = [name for name in switches if args[name] is not None and args[name] is not False]
    given = {name: v for name, v in args.items() if name in chosen or name not in switches}
    overload = getattr(getattr(torch.ops.kernmill, op.name), "_".join(chosen) or "default")
    made = list(_unbundle(overload(**given)))
    return bundle([args[n] if n in chosen else made.pop(0) for n in op.results_of(args)])


def _buffers(name: str, weight: Weight) -> Sequence[Tensor]:
    """The weight may be a real one, from a closure. Dynamo cannot read a context variable."""
    if not is_dynamo_compiling() and (target := TARGET.get()):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            pack(weight, target.weight_layout)
        return [b if isinstance(b, Tensor) else STAND_IN.get()(b) for b in weight.buffers]
    if not isinstance(weight.buffers[0], Tensor):
        raise ArgumentError(
            f"{name}: expected a Weight of torch tensors, since it is traced,"
            f" got one of {type(weight.buffers[0]).__name__}s"
        )
    return weight.buffers


def bundle(results: Sequence[Any]) -> Any:
    """As a function returns them: None, one, or a tuple."""
    return results[0] if len(results) == 1 else tuple(results) or None


def _unbundle(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else () if results is None else (results,)


def _bind(
    defaults: dict[str, Any], names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def _fix_static_sizes(op: Op, name: str, tensor: Tensor) -> None:
    """torch.compile may take any size as dynamic. Have it guard the ones that kernels fix."""
    if name in (*op.types, *op.outputs):
        with suppress(ValueError):  # A wrong rank, which `infer` reports.
            for size in op.generalize(name, TensorType("", tuple(tensor.shape))).shape:
                if isinstance(size, torch.SymInt):
                    guard_int(size)


def _fake(op: Op, bind: _Bind, /, *args: Any, **kwargs: Any) -> Any:
    bound, symbolic = bind(args, kwargs), dict[Any, Any]()

    def size(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        if value.node.expr.is_Integer:
            return int(value)
        symbolic[value.node.expr] = value
        return value.node.expr

    tensors = {name: value for name, value in bound.items() if isinstance(value, Tensor)}
    if TARGET.get() is None:
        for name, tensor in tensors.items():
            _fix_static_sizes(op, name, tensor)
    types: dict[str, Any] = {
        name: TensorType(short_name(t.dtype), tuple(map(size, t.shape)))
        for name, t in tensors.items()
    }
    for name in op.quantizable:
        if descriptor := bound.get(f"{name}_descriptor"):
            types[name] = parse_descriptor(descriptor)[0]

    def traced(size: Any) -> Any:
        if isinstance(size, int) or size in symbolic:
            return symbolic.get(size, size)
        return sympy_interp(PythonReferenceAnalysis, symbolic, size)

    like = next(iter(tensors.values()))
    results = [
        like.new_empty([traced(n) for n in result.shape], dtype=torch_dtype(result.dtype))
        for name, result in op.infer(bound | types).results.items()
        if name not in kwargs
    ]
    return bundle(results)
