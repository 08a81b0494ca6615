"""Checks a call's arguments against a signature, once for each set of shapes and strides."""

import math
import numbers
import struct
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kernmill.errors import ArgumentError
from kernmill.runtime.artifact.manifest import (
    ConstantParameter,
    ScalarParameter,
    Signature,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.call import arrays, status
from kernmill.runtime.call.arrays import Facts, Family
from kernmill.runtime.call.overlap import Operand, OverlapGuard, overlaps_itself
from kernmill.runtime.call.unrolled import Unrolled
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.runtime.expr import evaluate
from kernmill.runtime.weight import Weight, pack
from kernmill.runtime.weights import layouts

MAX_SIZE = 2**31 - 1  # Kernels take sizes in 32 bits. Strides and offsets have 64.
SCALAR_LIMITS = {"f32": 3.4e38, "i32": MAX_SIZE}
TINY = 2.0**-128  # A positive scalar is above it, so that its inverse fits f32.
_F32_MAX = (2 - 2**-23) * 2.0**127
_F32, _U32 = struct.Struct("<f"), struct.Struct("<I")

Run = Callable[[list[int]], None]  # Takes the values of a signature's moving inputs.


class Layout(NamedTuple):
    """What an executor needs to know of the arguments, apart from their addresses."""

    fixed: Mapping[str, int]
    extents: Mapping[str, int]  # The bytes that each tensor reaches over.
    device: str
    family: Family
    facts: Mapping[str, Facts]


class Call:
    """A checked call. `repeat` makes it with any arguments of the same shapes and strides."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        values: Sequence[Any],
        device: str,
        prepare: Callable[[Layout], Run],
    ) -> None:
        self._name, self._signature = name, signature
        self._device = device  # "cuda" takes the number of the first tensor's device.
        self._family: Family = arrays.NUMPY
        self._sizes: dict[str, int] = {}
        self._facts: dict[str, Facts] = {}
        self._readers: dict[str, tuple[int, Callable[[Any], int]]] = {}
        self._copies: list[tuple[int, Callable[..., Any]]] = []
        self._allocations: list[tuple[int, Callable[..., Any]]] = []
        self._operands: dict[str, Operand] = {}  # By the symbols of their addresses.
        self._weight_buffers: list[str] = []  # The same symbols, for these.
        self._in_storage: dict[str, Facts] = {}  # torch's tensors, by an expression for each.
        self._floats: list[tuple[int, ConstantParameter]] = []
        self._torch_tensors: dict[int, TensorParameter] = {}
        try:
            self._check(values)
        except ArgumentError as why:
            raise ArgumentError(f"{name}: {why}") from None
        for parameter, value in zip(signature.parameters, values, strict=True):
            if isinstance(parameter, WeightParameter):
                pack(value, parameter.layout)
        idle = any(self._sizes[size] == 0 for size in signature.idle_if_zero)
        self.repeat = self._write_out(None if idle else prepare(self._layout()))

    def _write_out(self, run: Run | None) -> Callable[[Sequence[Any]], Any]:
        """The steps as one function without loops, which would take as long as a small kernel."""
        signature, code = self._signature, Unrolled(len(self._signature.parameters))
        for index, constant in self._floats:
            code.add(
                f"{code.name(partial(_check_constant, f'{self._name}: ', constant))}(v{index})"
            )
        if self._torch_tensors:
            from kernmill.runtime.call import gradients

            gradients.write_prologue(code, self._name)
        inputs = {symbol: f"i{number}" for number, symbol in enumerate(signature.moving)}

        def read(indices: Container[int]) -> list[str]:
            readers = ((variable, *self._readers[symbol]) for symbol, variable in inputs.items())
            return [f"{v} = {code.name(get)}(v{i})" for v, i, get in readers if i in indices]

        # A tensor may have lost its memory, or a part of it, since a call like this one.
        refuse = f"{code.name(partial(_check_memory, self._name, signature))}(values)"
        given = set(range(len(signature.parameters))) - dict(self._allocations).keys()
        addresses = [inputs[symbol] for symbol in self._operands]
        held = [*addresses, *(inputs[symbol] for symbol in self._weight_buffers)]
        held += (_fits_its_storage(*tensor) for tensor in self._in_storage.items())
        code.add("try:")
        for line in *read(given), f"is_held = {' and '.join(held) or True}":
            code.add(f"    {line}")
        code.add(f"except RuntimeError: {refuse}; raise")
        code.add(f"if not is_held: {refuse}")
        if any(operand.parameter.written for operand in self._operands.values()):
            guard = OverlapGuard(self._name, list(self._operands.values()))
            code.add(f"places = {', '.join(addresses)},")
            code.add(f"if places not in {code.name(guard.safe)}: {code.name(guard)}(places)")
        for index, copy in self._copies:
            code.add(f"v{index} = {code.name(copy)}(v{index})")
        for index, allocate in self._allocations:
            code.add(f"v{index} = {code.name(allocate)}()")
        for line in read(dict(self._copies + self._allocations)):
            code.add(line)
        if run:
            self._write_run(code, f"{code.name(run)}([{', '.join(inputs.values())}])")
        for index, _ in self._copies:  # An argument that is returned is the caller's own.
            code.add(f"v{index} = values[{index}]")
        if tensors := self._torch_tensors:
            written = [index for index, parameter in tensors.items() if parameter.written]
            made = [index for index, _ in self._allocations]
            gradients.write_epilogue(code, self._name, [*tensors], written, made)
        code.add(f"return {_returned(signature.returns, code)}")
        return code.function()

    def _write_run(self, code: Unrolled, run: str) -> None:
        """While torch's profiler is on, it sees the run by name, with its tensors' shapes."""
        if torch := sys.modules.get("torch"):
            record = partial(torch._C._profiler._RecordFunctionFast, f"kernmill::{self._name}")
            tensors = ", ".join(f"v{index}" for index in self._torch_tensors)
            code.add(f"if {code.name(torch.autograd.profiler)}._is_profiler_enabled:")
            code.add(f"    with {code.name(record)}([{tensors}]): {run}")
            run = f"else: {run}"
        code.add(run)

    def _check(self, values: Sequence[Any]) -> None:
        signature, absent = self._signature, []
        for index, (parameter, value) in enumerate(zip(signature.parameters, values, strict=True)):
            match parameter:
                case TensorParameter(optional=True) if value is None:
                    absent.append((index, parameter.name, parameter.type))
                case TensorParameter():
                    self._check_tensor(index, parameter, value)
                case WeightParameter():
                    self._check_weight(index, parameter, value)
                case ScalarParameter():
                    read = _scalar_reader(self._name, parameter)
                    self._readers[f"{parameter.name}.value"] = index, read
                case ConstantParameter():
                    _check_constant("", parameter, value)
                    if isinstance(value, float):  # A repeated call may bring any other float.
                        self._floats.append((index, parameter))
        for check in signature.checks:
            expected, actual = (evaluate(e, self._sizes) for e in (check.expected, check.actual))
            if expected != actual:
                raise ArgumentError(check.message.format(expected, actual))
        for number, result in enumerate(signature.results):
            absent.append((len(values) + number, f"result.{number}", result))
        for index, name, tensor in absent:
            self._plan_allocation(index, name, tensor)

    def _check_tensor(self, index: int, parameter: TensorParameter, value: Any) -> None:
        name = parameter.name
        family, facts = arrays.describe(name, value)
        self._check_type(name, parameter.type, facts)
        self._check_device(name, facts.device)
        arrays.check_memory(name, value)
        if self._family in (arrays.NUMPY, arrays.DLPACK):
            self._family = family  # Results are torch's if any argument is.
        if family.has_gradients:
            self._torch_tensors[index] = parameter
        if family.has_gradients and 0 not in facts.shape:
            self._in_storage[f"v{index}"] = facts
        if parameter.written and not facts.writable:
            raise ArgumentError(f"{name}: expected a writable array, got a read-only one")
        if parameter.written and overlaps_itself(facts):
            raise ArgumentError(
                f"{name}: expected distinct elements, since it is written,"
                f" got shape {list(facts.shape)} with strides {list(facts.strides)}"
            )
        if 0 not in facts.shape:
            self._operands[f"{name}.address"] = Operand(parameter, facts)
        if need := _unmet_layout(parameter, facts):
            found = f"shape {list(facts.shape)} with strides {list(facts.strides)}"
            _allow_copy(self._name, parameter, facts, need, found)
            self._copies.append((index, family.dense))
            facts = facts._replace(strides=arrays.dense_strides(facts.shape))
        elif name in self._signature.spans:
            self._copies.append((index, partial(_aligned, self._name, parameter, family, facts)))
        self._facts[name] = facts
        self._readers[f"{name}.address"] = index, _address_reader(family)

    def _check_type(self, name: str, expected: TensorType, facts: Facts) -> None:
        known, actual = dict(self._sizes), TensorType(facts.dtype, facts.shape)
        wanted = tuple(
            self._sizes.setdefault(size, given) if isinstance(size, str) else size
            for size, given in zip(expected.shape, facts.shape, strict=False)
        )
        if len(expected.shape) != len(facts.shape) or TensorType(expected.dtype, wanted) != actual:
            bound = [f"{s} = {known[s]}" for s in known if s in expected.shape]
            where = f" with {', '.join(bound)}" if bound else ""
            raise ArgumentError(f"{name}: expected {expected}{where}, got {actual}")
        if max(facts.shape, default=0) > MAX_SIZE:
            raise ArgumentError(f"{name}: expected sizes of at most {MAX_SIZE}, got {actual}")

    def _check_device(self, name: str, device: str) -> None:
        if self._device == "cuda" and device.startswith("cuda:"):
            self._device = device
        if device != self._device:
            raise ArgumentError(f"{name}: expected device {self._device}, got {device}")

    def _check_weight(self, index: int, parameter: WeightParameter, value: Any) -> None:
        if not isinstance(value, Weight) or value._type != parameter.type:
            shown = value._type if isinstance(value, Weight) else type(value).__name__
            raise ArgumentError(
                f"{parameter.name}: expected a Weight {parameter.type}, got {shown}"
            )
        self._check_device(parameter.name, value.device)
        if value._flaw:
            raise ArgumentError(f"{parameter.name}: {value._flaw}")
        for number, part in enumerate(layouts.buffer_types(parameter.type, parameter.layout)):
            self._weight_buffers.append(symbol := f"{parameter.name}.{part}.address")
            self._readers[symbol] = index, _buffer_reader(value._family, number)
        if value._family.has_gradients:
            for number, facts in enumerate(buffer_facts(parameter, value.device).values()):
                self._in_storage[f"v{index}._state.buffers[{number}]"] = facts

    def _home(self) -> tuple[Family, str]:
        """The kind of array that results are, and their device."""
        return self._family, self._device

    def _plan_allocation(self, index: int, name: str, tensor: TensorType) -> None:
        family, device = self._home()
        shape = tuple(evaluate(size, self._sizes) for size in tensor.shape)
        self._facts[name] = Facts(tensor.dtype, shape, arrays.dense_strides(shape), device)
        self._allocations.append((index, family.allocator(shape, tensor.dtype, device)))
        self._readers[f"{name}.address"] = index, _address_reader(family)

    def _layout(self) -> Layout:
        for size in self._signature.never_zero:
            if self._sizes[size] == 0:
                raise ArgumentError(f"{self._name}: expected {size} of at least 1, got 0")
        known = dict(self._sizes)
        for name, facts in self._facts.items():
            dense = arrays.dense_strides(facts.shape)
            for axis, (n, stride) in enumerate(zip(facts.shape, facts.strides, strict=True)):
                known[f"{name}.stride{axis}"] = stride if n > 1 else dense[axis]
        return Layout(
            fixed={symbol: known[symbol] for symbol in self._signature.fixed},
            extents={name: arrays.extent(facts) for name, facts in self._facts.items()},
            device=self._device,
            family=self._family,
            facts=self._facts,
        )


def buffer_facts(parameter: WeightParameter, device: str) -> dict[str, Facts]:
    """Those of a weight's buffers once it is packed, by their parts' names."""
    types: dict[str, Any] = layouts.buffer_types(parameter.type, parameter.layout)
    return {
        part: Facts(kind.dtype, kind.shape, arrays.dense_strides(kind.shape), device)
        for part, kind in types.items()
    }


def _fits_its_storage(tensor: str, facts: Facts) -> str:
    """An expression for it. FSDP and offloading shrink a storage, and leave its tensors' shapes."""
    end = f"t.storage_offset() * {DTYPES[facts.dtype].size} + {arrays.extent(facts)}"
    return f"(t := {tensor}).untyped_storage().nbytes() >= {end}"


def _check_memory(entry: str, signature: Signature, values: Sequence[Any]) -> None:
    for parameter, value in zip(signature.parameters, values, strict=True):
        for array in value.buffers if isinstance(value, Weight) else [value]:
            if arrays.family_of(array):
                arrays.check_memory(f"{entry}: {parameter.name}", array)


def _check_constant(prefix: str, parameter: ConstantParameter, value: object) -> None:
    if (is_tensor := arrays.family_of(value)) or value != parameter.value:
        raise ArgumentError(
            f"{prefix}{parameter.name}: expected {parameter.value!r}, which this entry was built"
            f" for, got {'a tensor' if is_tensor else repr(value)}"
        )


def _unmet_layout(parameter: TensorParameter, facts: Facts) -> str | None:
    if not arrays.is_dense(facts, 0 if parameter.dense else -1):
        return "a contiguous tensor" if parameter.dense else "a contiguous last axis"
    if facts.negated:
        return "a tensor whose negative bit is not set"
    return "no negative stride" if min(facts.strides, default=0) < 0 else None


def _allow_copy(
    entry: str, parameter: TensorParameter, facts: Facts, need: str, found: str
) -> None:
    """An activation that kernels cannot read as it lies is copied first."""
    if parameter.pinned:
        raise ArgumentError(
            f"{parameter.name}: expected {need}, got {found};"
            " caches, weights and outputs are never copied"
        )
    if math.prod(facts.shape) * DTYPES[facts.dtype].size >= status.LARGE_BYTES:
        status.slow_path(f"{entry}: {parameter.name} is copied at every call, to get {need}")


def _aligned(
    entry: str, parameter: TensorParameter, family: Family, facts: Facts, array: Any
) -> Any:
    if (skip := family.address(array) % arrays.ALIGNMENT) == 0:
        return array
    need = f"an address that is a multiple of {arrays.ALIGNMENT}"
    _allow_copy(entry, parameter, facts, need, f"one {skip} bytes past it")
    return family.dense(array)


def _address_reader(family: Family) -> Callable[[Any], int]:
    """DLPack's copies and results are of another family than its arguments."""
    if family is not arrays.DLPACK:
        return family.address
    return lambda array: (arrays.family_of(array) or family).address(array)


def _buffer_reader(family: Family, number: int) -> Callable[[Weight], int]:
    address = family.address
    return lambda weight: address(weight._state.buffers[number])


def _scalar_reader(entry: str, parameter: ScalarParameter) -> Callable[[Any], int]:
    """Scalars travel as integers: an f32 as its bits."""
    real = parameter.type == "f32"
    usual, kind = (float, numbers.Real) if real else (int, numbers.Integral)
    limit = SCALAR_LIMITS[parameter.type]
    floor = TINY if parameter.positive else -limit

    def is_extreme(value: Any) -> bool:
        return real and not parameter.finite and not _F32_MAX < abs(value) < math.inf

    def read(value: Any) -> int:
        if value is None:
            value = parameter.default
        typed = type(value) is usual or (isinstance(value, kind) and not isinstance(value, bool))
        if not typed or not (floor < value <= limit or is_extreme(value)):
            wanted = f"{'positive ' if parameter.positive else ''}{'number' if real else 'integer'}"
            raise ArgumentError(
                f"{entry}: {parameter.name}: expected a {wanted} that fits {parameter.type},"
                f" got {value!r}"
            )
        return _U32.unpack(_F32.pack(value))[0] if real else int(value)

    return read


def _returned(returns: Any, code: Unrolled) -> str:
    """An expression for it. Nothing that a manifest holds becomes source text but numbers."""
    if returns is None or isinstance(returns, int):
        return "None" if returns is None else f"v{returns:d}"
    kind, *items = returns
    if kind == "dict":
        return f"{{{', '.join(f'{code.name(k)}: {_returned(v, code)}' for k, v in items)}}}"
    listed = "".join(f"{_returned(item, code)}, " for item in items)
    return {"tuple": f"({listed})", "list": f"[{listed}]"}[kind]
