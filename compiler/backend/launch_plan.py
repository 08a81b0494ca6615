"""Stage 8, for GPUs: reads each entry's launches from IREE's HAL code, into our own vocabulary."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from iree.compiler import ir

from kernmill.errors import CompileError, UnsupportedError
from kernmill.runtime.artifact.manifest import SMS, Copy, Fill, KernelLaunch, Plan, Signature
from kernmill.runtime.executors.vm import function_name
from kernmill.runtime.expr import Expr
from kernmill.targets import Target

# Host ops that mean nothing once every launch goes to one stream, in order.
_NO_EFFECT = re.compile(
    r"util\.(null|global\.load|status\.check_ok|optimization_barrier)"
    r"|hal\.(fence\..*|buffer\.assert|device\.(allocator|queue\.(execute|barrier)))"
    r"|hal\.command_buffer\.(create|execution_barrier|finalize)"
)
_BINARY = {
    "addi": "add",
    "subi": "sub",
    "muli": "mul",
    "andi": "and",
    "ori": "or",
    "xori": "xor",
    "divsi": "quot",
    "divui": "div",
    "floordivsi": "div",
    "remsi": "mod",
    "remui": "mod",
    "minsi": "min",
    "minui": "min",
    "maxsi": "max",
    "maxui": "max",
    "shli": "shl",
    "shrui": "shr",
    "shrsi": "shr",
    "select": "select",
}
_CASTS = ("index_cast", "index_castui", "trunci", "extsi", "extui", "bitcast")
# arith.cmpi's predicates by number: the comparison, and whether its operands are swapped.
_PREDICATES = (
    ("eq", False),
    ("ne", False),
    *[("lt", False), ("le", False), ("lt", True), ("le", True)] * 2,
)


class Export(NamedTuple):
    block: tuple[int, ...]
    shared_bytes: int


def read_exports(text: str) -> dict[str, Export]:
    """Each kernel's block and shared memory, from a module whose executables are not yet binary."""
    exports = {}

    def visit(op: Any) -> Any:
        if op.name != "hal.executable.export":
            return ir.WalkResult.ADVANCE
        attributes = op.attributes
        shared = (
            "workgroup_local_memory" in attributes and attributes["workgroup_local_memory"].value
        )
        block = tuple(size.value for size in attributes["workgroup_size"])
        exports[attributes["sym_name"].value] = Export(block, int(shared))
        return ir.WalkResult.SKIP

    with ir.Context():
        module = ir.Module.parse(text)
        module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return exports


def read_plans(
    text: str,
    signatures: Mapping[str, Signature],
    exports: Mapping[str, Export],
    members: Mapping[str, str],
    target: Target,
) -> dict[str, Plan]:
    """`members` says where the artifact keeps the machine code of each of IREE's executables."""
    with ir.Context():
        module = ir.Module.parse(text)
        functions = {
            op.attributes["sym_name"].value: op
            for op in module.body.operations
            if op.operation.name == "util.func"
        }
        plans = {}
        for entry, signature in signatures.items():
            reader, name = _Reader(signature, exports, members, target), function_name(entry)
            reader.read(functions[name])
            sizer = functions.get(f"{name}_transients_size")
            scratch = reader.read(sizer)[0] if sizer else 0
            plans[entry] = Plan(tuple(reader.values.items()), scratch, tuple(reader.steps))
    return plans


class _Reader:
    def __init__(
        self,
        signature: Signature,
        exports: Mapping[str, Export],
        members: Mapping[str, str],
        target: Target,
    ) -> None:
        spans = [f"{name}.address" for name in signature.spans]
        self._arguments = ["status", "scratch", *spans, *signature.moving, *signature.fixed]
        self._arguments += [SMS] * signature.takes_sms
        self._exports, self._members, self._target = exports, members, target
        self.values: dict[str, Expr] = {}
        self.steps: list[KernelLaunch | Copy | Fill] = []

    def read(self, function: Any) -> list[Any]:
        """Record a function's steps, and return its results."""
        block, *others = function.regions[0].blocks
        if others:
            raise UnsupportedError("a GPU function cannot branch on the host")
        known: dict[Any, Any] = dict(zip(block.arguments, self._arguments, strict=True))
        for op in block.operations:
            name, operands = op.operation.name, [known.get(value) for value in op.operands]
            if name == "util.return":
                return operands
            if _NO_EFFECT.fullmatch(name):
                continue
            if name.startswith(("hal.command_buffer.", "hal.device.queue.")):
                self.steps.append(self._step(op, operands))
            elif (result := self._value(op, operands)) is not None:
                known[op.results[0]] = result
        raise AssertionError("a function ends in a return")

    def _value(self, op: Any, operands: list[Any]) -> Any:
        name, expr = op.operation.name, None
        kind = name.removeprefix("arith.")
        if name == "hal.executable.lookup.function":
            return ir.SymbolRefAttr(op.attributes["entry_point"]).value
        if name == "hal.buffer.length":
            return 0  # Lengths only bound IREE's own bindings.
        if kind == "constant":
            return int(op.attributes["value"].value)
        if kind in _CASTS:
            return operands[0]  # A launch takes the low 32 bits of each word.
        if kind in _BINARY:
            expr = (_BINARY[kind], *operands)
        elif kind == "cmpi":
            comparison, swapped = _PREDICATES[op.attributes["predicate"].value]
            expr = (comparison, *(operands[::-1] if swapped else operands))
        elif kind in ("ceildivsi", "ceildivui") or name == "util.align":
            expr = ("div", ("add", operands[0], ("sub", operands[1], 1)), operands[1])
            expr = ("mul", expr, operands[1]) if name == "util.align" else expr
        if expr is None or None in operands:
            raise CompileError(f"{name} cannot be part of a launch plan")
        self.values[label := f"#{len(self.values)}"] = expr
        return label

    def _step(self, op: Any, operands: list[Any]) -> KernelLaunch | Copy | Fill:
        kind = op.operation.name.removeprefix("hal.command_buffer.")
        # An entry of one copy or fill has no command buffer, and puts it on the queue.
        if kind in ("copy_buffer", "hal.device.queue.copy"):
            *_, source, source_offset, destination, destination_offset, size = operands
            return Copy(_at(source, source_offset), _at(destination, destination_offset), size)
        if kind in ("fill_buffer", "hal.device.queue.fill"):
            *_, destination, offset, size, pattern = operands
            return Fill(_at(destination, offset), size, pattern, op.operands[-1].type.width // 8)
        if kind != "dispatch":
            raise CompileError(f"{op.operation.name} cannot be part of a launch plan")
        (executable, _, kernel), grid, rest = operands[2], operands[3:6], operands[6:]
        count = sum(str(value.type) == "i32" for value in list(op.operands)[6:])
        words, bindings = rest[:count], (len(rest) - count) // 3
        buffers, offsets = rest[count:][:bindings], rest[count + bindings :][:bindings]
        if ours := executable == f"{kernel}_executable":
            grid = [words[0], 1, 1]  # Our kernels' count of units, which may be zero.
        arguments = (*map(_at, buffers, offsets), *words)
        # PTX has no dots in its names. AMD's code objects keep them.
        symbol = re.sub(r"\W", "_", kernel) if self._target.device == "cuda" else kernel
        image, export = self._members[executable], self._exports[kernel]
        overlaps = ours and "pdl" in self._target.instructions
        return KernelLaunch(image, symbol, tuple(grid), *export, arguments, overlaps)


def _at(buffer: Expr | None, offset: Expr) -> Expr:
    if buffer is None:
        raise UnsupportedError(
            "a GPU function cannot embed a constant tensor: pass it as an argument"
        )
    return ("add", buffer, offset) if offset else buffer
