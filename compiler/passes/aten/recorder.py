"""Runs torch code on fake tensors, and records the primitives that the table's rules make of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from kernmill.compiler.frontend.views import Sizes
from kernmill.compiler.graph import Output, Ref, Region
from kernmill.compiler.passes.aten import table
from kernmill.compiler.passes.aten.table import Refused, aten, is_empty
from kernmill.runtime.artifact.manifest import Check
from kernmill.runtime.call.check import MAX_SIZE
from kernmill.runtime.dtypes import DTYPES, TensorType, short_name
from kernmill.targets import spirv
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, temporary
from kernmill.templates.symbolic import to_expr

UNSERVED = "do not serve code that IREE generates"
_SCALAR = TensorType("f32", ())
_NAMES = {getattr(torch, dtype.long_name): name for name, dtype in DTYPES.items()}
_NAMES[torch.float64] = "f64"
# IREE's conversions of fp8 mishandle overflow and NaN on a CPU, and do not compile for a GPU.
del _NAMES[torch.float8_e4m3fn], _NAMES[torch.float8_e5m2]


@dataclass(eq=False)
class _Value:
    """What a tensor holds at one time: a result in a region, or an operand from outside it."""

    type: TensorType
    region: Region | None = None
    ref: Ref | None = None
    operand: Any = None
    may_fold: bool = False


class _Alias(NamedTuple):
    """How a view was made, so that it follows its base through updates in place."""

    base: Tensor
    make: Callable[[Tensor], Tensor]
    seen: _Value | None


def current() -> "Recorder":
    return cast(Recorder, _get_current_dispatch_mode())


class Recorder(TorchDispatchMode):
    def __init__(self, shapes: Any, sizes: Sizes, device: str, prints: bool = False) -> None:
        super().__init__()
        self.device = device
        self.prints = prints  # The primitives become loops of our own, and not IREE's.
        self.slow: dict[str, str] = {}  # Why each of some kernels does not serve.
        self.origin = ""  # The torch op that is being decomposed.
        self.wide = torch.float32 if device in spirv.DEVICES else torch.float64
        self._shapes, self._sizes = shapes, sizes
        self._values: dict[Tensor, _Value] = {}
        self._aliases: dict[Tensor, _Alias] = {}
        self._inputs: set[Tensor] = set()
        self.steps: list[Call | Region] = [region := Region()]
        self._region = region

    def input(self, tensor: Tensor, operand: Any) -> None:
        self._inputs.add(tensor)
        self._values[tensor] = _Value(getattr(operand, "type", _SCALAR), operand=operand)

    def output(self, tensor: Tensor, storage: Storage) -> None:
        """Have the open region store a tensor."""
        ref = self._ref(tensor)
        self._region.outputs.append(Output(ref, tuple(range(tensor.dim())), storage))

    def emit(self, op: Any, *args: Any, like: tuple[Any, torch.dtype], **options: Any) -> Tensor:
        """A primitive, with the shape and dtype of its result."""
        if not is_empty(result := self.blank(*like)):
            kind = self._type(result)
            ref = self._region.add(op, *map(self._argument, args), **options)
            self._region.types[ref], self._region.origins[ref] = kind, self.origin
            self._values[result] = _Value(kind, self._region, ref, may_fold=self._folds(op, args))
        return result

    def note_slow(self, kernels: str, reason: str) -> None:
        self.slow[kernels] = reason

    def may_fold(self, tensor: Tensor) -> bool:
        """Whether IREE might fold it to one number, as it never does arithmetic on real floats."""
        is_one = all(str(size) == "1" for size in tensor.shape)
        return is_one or not tensor.is_floating_point() or self._value(tensor).may_fold

    def _folds(self, op: Any, args: Sequence[Any]) -> bool:
        operands = [self.may_fold(arg) for arg in args if isinstance(arg, Tensor)]
        if op is aten.where.self:
            return any(operands[1:])
        return op is aten.embedding.default or all(operands)

    def launch(self, kernel: str, writes: dict[str, Tensor], **args: Any) -> list[Tensor]:
        """A microkernel. It updates copies of `writes`, of which a `blank` has no values yet."""
        operands = {name: self._operand(value) for name, value in args.items()}
        results = []
        for name, tensor in writes.items():
            kind = self._type(tensor)
            operands[name] = view = temporary(kind.dtype, *kind.shape)
            if tensor in self._values:
                self.output(tensor, view.storage)
            results.append(result := self.blank(tensor.shape, tensor.dtype))
            self._values[result] = _Value(kind, operand=view)
        self._region = Region()
        self.steps += Call(kernel, operands, tuple(writes)), self._region
        return results

    def expect(self, holds: Tensor, message: str) -> None:
        """Make the call raise unless all of `holds` is true. The code still runs to its end."""
        if not is_empty(holds):
            args = {"holds": self._operand(holds.all().int()), "message": message}
            self.steps.append(Call("expect", args, ()))

    def is_narrow(self, size: Any) -> bool:
        """Whether it always fits an i32, as an argument's does. A product of those may not."""
        size = self._sizes(size)
        return bool(size <= MAX_SIZE if isinstance(size, int) else size.is_Symbol)

    def expect_narrow(self, size: Any, counted: str) -> None:
        if not self.is_narrow(size):
            count, message = (
                to_expr(self._sizes(size)),
                f"expected at most {{}} {counted}, got {{}}",
            )
            self._sizes.checks.append(Check(("min", count, MAX_SIZE), count, message))

    def blank(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with _pop_mode_temporarily(), self._shapes.suppress_guards():
            return torch.empty(shape, dtype=dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if table.is_query(op):
            return op(*args, **kwargs)
        if definition := table.definition(op):
            with self:
                return definition(*args, **kwargs)
        if op._schema.is_mutable and not table.is_decomposed(op):
            return self._update(op, args, kwargs)
        rule = table.rule_for(op)
        with self._shapes.suppress_guards():  # Those of strides, which mean nothing here.
            out = op(*args, **kwargs)
        results = _listed(out)
        if out is None or not all(map(is_empty, results)):
            with self:
                for result, value in zip(results, _listed(rule(out, *args, **kwargs)), strict=True):
                    self._assign(result, value)
        for number, result in enumerate(results if op.is_view else ()):
            if result is not args[0]:

                def make(base: Tensor, number: int = number) -> Tensor:
                    return _listed(table.on_any_strides(op)(base, *args[1:], **kwargs))[number]

                self._aliases[result] = _Alias(args[0], make, self._values.get(args[0]))
        return out

    def _assign(self, tensor: Tensor | None, value: Tensor) -> None:
        if tensor is None or is_empty(tensor):
            return
        if value.shape != tensor.shape:
            raise Refused(f"its decomposition has shape {value.shape}, and not {tensor.shape}")
        self._values[tensor] = self._value(value.to(tensor.dtype))

    def _update(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """An op that works in place, or has `out=`, is its pure form and a write."""
        pure = {name: value for name, value in kwargs.items() if name != "out"}
        with self:
            value = table.pure_form(op)(*args, **pure)
        target = op(*args, **kwargs)
        with self:
            if torch.Tag.inplace_view in op.tags:
                self._aliases.pop(target, None)
                self._assign(target, value)
            else:
                self._write(target, value)
        return target

    def _write(self, tensor: Tensor, value: Tensor) -> None:
        if tensor in self._inputs:
            raise Refused("it writes to an argument, which its schema does not declare")
        if tensor not in self._aliases:
            return self._assign(tensor, value)
        base, make, _ = self._aliases[tensor]
        positions = make(torch.arange(base.numel()).view(base.shape))
        self._write(base, aten.put(base, positions, value.to(base.dtype)))

    def _value(self, tensor: Tensor) -> _Value:
        if (alias := self._aliases.get(tensor)) and alias.seen is not self._value(alias.base):
            self._values[tensor] = self._value(alias.make(alias.base))
            self._aliases[tensor] = alias._replace(seen=self._value(alias.base))
        return self._values[tensor]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._argument, argument))
        if isinstance(argument, torch.SymInt):
            size = self._sizes(argument)
            return size if isinstance(size, int) else self._region.input(size)
        return self._ref(argument) if isinstance(argument, Tensor) else argument

    def _ref(self, tensor: Tensor) -> Ref:
        self._type(tensor)
        value = self._value(tensor)
        if value.ref and value.region is self._region:
            return value.ref
        return self._region.input(self._stored(value))

    def _operand(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return self._sizes(argument)
        if (value := self._value(argument)).region:
            return self._stored(value)
        copy = temporary(value.type.dtype, *value.type.shape)  # passes/forward.py may spare it.
        self.output(argument, copy.storage)
        return copy

    def _stored(self, value: _Value) -> Any:
        if value.operand is None:
            assert value.region and value.ref
            value.operand = temporary(value.type.dtype, *value.type.shape)
            axes = tuple(range(len(value.type.shape)))
            value.region.outputs.append(Output(value.ref, axes, value.operand.storage))
        return value.operand

    def _type(self, tensor: Tensor) -> TensorType:
        if tensor.dtype not in _NAMES or (tensor.dtype == torch.float64 != self.wide):
            raise Refused(f"torch ops cannot compute with {short_name(tensor.dtype)}")
        return TensorType(_NAMES[tensor.dtype], tuple(map(self._sizes, tensor.shape)))


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]
