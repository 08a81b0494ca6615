"""A library's entries under their own names, with tensors in and out, for stock IREE to call.

An export does in IREE's virtual machine what runtime/call/ does in Python: it checks the arguments,
allocates results and scratch, calls the entry's raw function, and raises what the kernels report.
It joins the module at the HAL stage, since only then has IREE planned the scratch.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernmill.compiler.backend.mlir import Body
from kernmill.compiler.backend.signature import thread_inputs
from kernmill.runtime.artifact.manifest import (
    SMS,
    ScalarParameter,
    Signature,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.artifact.manifest_checks import returned_indices
from kernmill.runtime.call.check import MAX_SIZE, SCALAR_LIMITS, TINY
from kernmill.runtime.drivers.gpu import STATUS_BYTES
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.runtime.executors.vm import function_name
from kernmill.runtime.expr import Expr, fold, names
from kernmill.runtime.weights import layouts
from kernmill.targets import Target, spirv
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Real, temporary
from kernmill.templates.render import Site, environment, render
from kernmill.templates.symbolic import symbol

_INVALID_ARGUMENT = 3  # One of IREE's status codes.
_DEVICE = re.compile(r"(?m)^  util\.global private (@.*) : !hal\.device$")
_BUFFER, _VIEW, _LIST = "!hal.buffer", "!hal.buffer_view", "!util.list<!hal.buffer>"
# Where MLIR's names differ. IREE takes integers of either sign, and gives NumPy the right one.
_ELEMENTS = {"fp8": "f8E4M3FN", "e5m2": "f8E5M2", "bool": "i1", "u8": "ui8"}
_ELEMENTS |= {name: f"s{name}" for name in ("i8", "i16", "i32", "i64")}


class RawFunction(NamedTuple):
    """An entry as the runtime calls it: see `Signature`."""

    signature: Signature
    spans: Sequence[str]
    integers: Sequence[str]


def locator(target: Target) -> Site:
    """The kernel that finds a buffer's address. Its last word says where to store that."""
    args = {"buffer": temporary("u8", 1), "word": symbol("word")}
    return render(Launch("locate.cc.j2", 1, args, ()), target)


def declaration(entry: str, signature: Signature) -> str:
    """As in "norm(x: f32[tokens, 64]) -> (f32[tokens, 64])"."""
    tensors = _tensors(signature)
    written = {p.name for p in signature.parameters if isinstance(p, TensorParameter) and p.written}
    taken = (f"{'inout ' * (n in written)}{n}: {kind}" for n, kind in _arguments(signature).items())
    kinds = (tensors[name] for name in _returned(signature))
    given = (TensorType(kind.dtype, tuple(map(_text, kind.shape))) for kind in kinds)
    return f"{entry}({', '.join(taken)}) -> ({', '.join(map(str, given))})"


def added_to(
    hal: str, functions: Mapping[str, RawFunction], faults: Mapping[str, str], target: Target
) -> str:
    """The text of a module at the HAL stage, with an export for each function."""
    exports = [
        _Export(entry, raw, f"@{function_name(entry)}_transients_size(" in hal, target)
        for entry, raw in functions.items()
    ]
    template = environment().get_template("mlir/exports.mlir.j2")
    text = template.render(
        exports=exports,
        device=_DEVICE.findall(hal)[0],
        faults=faults,
        string=_string,
        invalid_argument=_INVALID_ARGUMENT,
    )
    for entry in functions:  # IREE's own names must give way.
        if f"hal.executable private @{entry} " in hal:
            hal = hal.replace(f"@{entry} ", f"@{entry}.code ")
            hal = hal.replace(f"(@{entry}::", f"(@{entry}.code::")
    hal = hal.replace("util.func public @locate.", "util.func private @locate.")
    return f"{hal.rstrip().removesuffix('}')}{text}}}\n"


def _string(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def _text(size: Expr) -> Any:
    return fold(size, {name: name for name in names(size)})


def _tensors(signature: Signature) -> dict[str, TensorType]:
    """Parameters, the buffers of weights, and results."""
    found = {}
    for p in signature.parameters:
        if isinstance(p, TensorParameter):
            found[p.name] = p.type
        elif isinstance(p, WeightParameter):
            parts = layouts.buffer_types(p.type, p.layout)
            found |= {f"{p.name}.{part}": kind for part, kind in parts.items()}
    return found | {f"result.{number}": kind for number, kind in enumerate(signature.results)}


def _arguments(signature: Signature) -> dict[str, TensorType | str]:
    """The tensors, and then the scalars that have no default.

    An output is among them only if it has a size that no input gives.
    """
    tensors, parameters = _tensors(signature), signature.parameters
    outputs = [p.name for p in parameters if isinstance(p, TensorParameter) and p.optional]
    found = {n: tensors[n] for n in [*tensors][: len(tensors) - len(signature.results)]}
    known = {size for name, kind in found.items() if name not in outputs for size in kind.shape}
    for name in outputs:
        if all(isinstance(size, int) or size in known for size in found[name].shape):
            del found[name]
    scalars = (p for p in parameters if isinstance(p, ScalarParameter) and p.default is None)
    return {**found, **{p.name: p.type for p in scalars}}


def _returned(signature: Signature) -> list[str]:
    values = [p.name for p in signature.parameters]
    values += (f"result.{number}" for number in range(len(signature.results)))
    return [values[index] for index in returned_indices(signature.returns)]


def _product(sizes: Sequence[Expr]) -> Expr:
    product: Expr = 1
    for size in sizes:
        product = "mul", product, size
    return product


class _Export:
    """One function. Its body's inputs are the raw function's integers, as they become known."""

    def __init__(self, name: str, raw: RawFunction, has_scratch: bool, target: Target) -> None:
        self.name, self.declaration = name, declaration(name, raw.signature)
        self.body, self.returned = Body(()), _returned(raw.signature)
        self.arguments: list[str] = []
        self._signature, self._target = raw.signature, target
        self._tensors = _tensors(raw.signature)
        self._views: dict[str, str] = {}
        self._buffers: dict[str, str] = {}

        self._take_arguments()
        self._check_sizes()
        self._refuse_shared_buffers()
        for tensor, kind in self._tensors.items():
            if tensor not in self._views:
                self._allocate(tensor, kind)
        idle: Expr = 0
        for size in raw.signature.idle_if_zero:
            idle = "or", idle, ("eq", size, 0)
        self._add(f"cf.cond_br {self.body.flag(idle)}, ^done, ^run", "^run:")
        for size in raw.signature.never_zero:
            self._expect(("ne", size, 0), f"expected {size} of at least 1, got 0")
        self._call(raw, has_scratch)
        views = ", ".join(self._views[tensor] for tensor in self.returned)
        types = ", ".join([_VIEW] * len(self.returned))
        self._add("cf.br ^done", "^done:", f"util.return {views}{' : ' * bool(views)}{types}")

    def _add(self, *lines: str) -> None:
        self.body.lines += lines

    def _expect(self, holds: Expr, message: str) -> None:
        """In a branch, since IREE refuses a `check_ok` that it can see never fails."""
        code = self.body.pure(f"arith.constant {_INVALID_ARGUMENT} : i32")
        fail = f"util.status.check_ok {code}, {_string(f'{self.name}: {message}')}"
        self._add(f"scf.if {self.body.flag(('eq', holds, 0))} {{ {fail} }}")

    def _index(self, size: Expr) -> str:
        return self.body.pure(f"arith.index_cast {self.body.i64(size)} : i64 to index")

    def _input(self, name: str, operation: str, kind: str) -> str:
        """Makes the result of an operation known to expressions, and returns its name there."""
        cast = "index_cast" if kind == "index" else "extui" if kind == "i1" else "extsi"
        value = self.body.emit(operation)
        self.body.inputs[name] = self.body.emit(f"arith.{cast} {value} : {kind} to i64")
        return name

    def _layout(self, kind: TensorType) -> str:
        element = _ELEMENTS.get(kind.dtype, kind.dtype)
        return (
            f"shape([{', '.join(map(self._index, kind.shape))}])"
            f" type({self.body.pure(f'hal.element_type<{element}> : i32')})"
            f" encoding({self.body.pure('hal.encoding_type<dense_row_major> : i32')})"
        )

    def _bytes(self, kind: TensorType) -> Expr:
        return _product([*kind.shape, DTYPES[kind.dtype].size])

    def _take_arguments(self) -> None:
        given = {}
        for number, (name, kind) in enumerate(_arguments(self._signature).items()):
            given[name] = value = f"%arg{number}"
            self.arguments.append(f"{value}: {_VIEW if name in self._tensors else kind}")
            if isinstance(kind, TensorType):
                self._take_tensor(name, kind, value)
        for scalar in self._signature.parameters:
            if isinstance(scalar, ScalarParameter):
                self._take_scalar(scalar, given.get(scalar.name))

    def _take_tensor(self, name: str, kind: TensorType, view: str) -> None:
        operand = f"<{view} : {_VIEW}>"
        rank = self._input(f"{name}.rank", f"hal.buffer_view.rank{operand} : index", "index")
        self._expect(("eq", rank, len(kind.shape)), f"{name}: expected {kind}, got another rank")
        for axis, size in enumerate(kind.shape):
            if isinstance(size, str) and size not in self.body.inputs:
                self._input(size, f"hal.buffer_view.dim{operand}[{axis}] : index", "index")
                self._expect(
                    ("le", size, MAX_SIZE), f"{name}: expected sizes of at most {MAX_SIZE}"
                )
        label = _string(f"{self.name}: {name}: expected {kind}:")
        self._add(f"hal.buffer_view.assert{operand} message({label}) {self._layout(kind)}")
        self._views[name] = view
        self._buffers[name] = self.body.emit(f"hal.buffer_view.buffer{operand} : {_BUFFER}")

    def _take_scalar(self, scalar: ScalarParameter, value: str | None) -> None:
        """It travels as an integer: an f32 as its bits."""
        body, name, real = self.body, f"{scalar.name}.value", scalar.type == "f32"
        if value is None:
            assert scalar.default is not None
            word = Real.of(scalar.default).bits if real else int(scalar.default)
            body.inputs[name] = body.i64(word)
            return
        if real:
            self._input(name, f"arith.bitcast {value} : f32 to i32", "i32")
        else:
            body.inputs[name] = body.emit(f"arith.extsi {value} : i32 to i64")
        if scalar.positive:  # The bits of positive floats are in their order.
            self._expect(
                ("lt", Real.of(TINY).bits if real else 0, name),
                f"{scalar.name}: expected a positive number",
            )
        if real and scalar.finite:
            self._expect(
                ("le", ("and", name, 2**31 - 1), Real.of(SCALAR_LIMITS["f32"]).bits),
                f"{scalar.name}: expected a finite number",
            )

    def _check_sizes(self) -> None:
        for check in self._signature.checks:
            message = check.message.format(_text(check.expected), "another")
            self._expect(("eq", check.expected, check.actual), message)
        if self._target.device in spirv.DEVICES:
            for name, kind in self._tensors.items():
                self._expect(("lt", self._bytes(kind), 2**31), f"{name}: expected under 2 GiB")

    def _refuse_shared_buffers(self) -> None:
        tensors = (p for p in self._signature.parameters if isinstance(p, TensorParameter))
        if not (written := [p.name for p in tensors if p.written and p.name in self._buffers]):
            return
        count = self._index(len(self._buffers))
        buffers = self.body.emit(f"util.list.create {count} : {_LIST}")
        self._add(f"util.list.resize {buffers}, {count} : {_LIST}")
        for number, buffer in enumerate(self._buffers.values()):
            self._add(f"util.list.set {buffers}[{self._index(number)}], {buffer} : {_LIST}")
        for name in written:
            operands = {buffers: _LIST, self._buffers[name]: _BUFFER}
            self.body.inputs[f"{name}.uses"] = self._invoke("list.count", operands.items(), "i64")
            message = f"{name}: expected memory of its own, since it is written"
            self._expect(("eq", f"{name}.uses", 1), message)

    def _allocate(self, name: str, kind: TensorType) -> None:
        size = self._index(self._bytes(kind))
        # IREE's Python cannot copy back from a Vulkan device's own memory.
        allocate = "allocate.host" if self._target.device == "vulkan" else "allocate.device"
        self._buffers[name] = buffer = self._invoke(allocate, [(size, "index")], _BUFFER)
        self._views[name] = self.body.emit(
            f"hal.buffer_view.create buffer({buffer} : {_BUFFER})[{self._index(0)}, {size}]"
            f" {self._layout(kind)} : {_VIEW}"
        )

    def _invoke(self, function: str, operands: Any, result: str = "") -> str:
        values, types = (", ".join(column) for column in zip(*operands, strict=True))
        call = f"util.call @{function}({values}) : ({types}) -> ({result})"
        if result:
            return self.body.emit(call)
        self._add(call)
        return ""

    def _call(self, raw: RawFunction, has_scratch: bool) -> None:
        body, function = self.body, function_name(self.name)
        size = self._index(STATUS_BYTES + 8 * len(raw.signature.buffers))
        status = self._invoke("status.new", [(size, "index")], _BUFFER), _BUFFER
        self._locate(status)
        self._describe_machine()
        for name, kind in self._tensors.items():
            for axis in range(len(kind.shape)):
                if (stride := f"{name}.stride{axis}") in raw.integers:
                    body.inputs[stride] = body.i64(_product(kind.shape[axis + 1 :]))
        rest = [(self._buffers[name], _BUFFER) for name in raw.spans]
        rest += ((body.i64(name), "i64") for name in raw.integers)
        scratch = status
        if has_scratch:
            size = self._invoke(f"{function}_transients_size", [status, status, *rest], "index")
            if self._target.device in spirv.DEVICES:
                body.inputs["scratch.bytes"] = body.emit(f"arith.index_cast {size} : index to i64")
                self._expect(("lt", "scratch.bytes", 2**31), "expected temporaries of under 2 GiB")
            scratch = self._invoke("allocate.device", [(size, "index")], _BUFFER), _BUFFER
        self._invoke(function, [status, scratch, *rest])
        self._invoke("status.check", [status])

    def _locate(self, status: tuple[str, str]) -> None:
        body, tensors = self.body, self._signature.buffers
        if self._target.device in spirv.DEVICES:  # Their code takes buffers, and no addresses.
            body.inputs |= {f"{name}.address": body.i64(0) for name in tensors}
            return
        operands = [status]
        for name in tensors:  # An empty one cannot be bound, and any address will do for it.
            choice = f"{body.flag(self._bytes(self._tensors[name]))}, {self._buffers[name]}"
            operands.append((body.emit(f"arith.select {choice}, {status[0]} : {_BUFFER}"), _BUFFER))
        self._invoke(f"locate.{len(tensors)}", operands)
        for number, name in enumerate(tensors):
            at = self._index(STATUS_BYTES + 8 * number), "index"
            body.inputs[f"{name}.address"] = self._invoke("status.address", [status, at], "i64")

    def _describe_machine(self) -> None:
        """IREE's GPU drivers do not tell the count of SMs, and any count gives the right result."""
        self.body.inputs[SMS] = self.body.i64(self._target.processors)
        if self._target.is_cpu:
            workers = self.body.emit("util.call @device.workers() : () -> i64")
            self.body.inputs |= dict.fromkeys(thread_inputs(self._target), workers)
