"""A call as a pure function: the op's definition, between reads and writes of memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kernmill.compiler.backend.lower import Lowered
from kernmill.compiler.backend.spirv import forms
from kernmill.compiler.backend.spirv.memory import STATUS, Memory
from kernmill.compiler.backend.spirv.operands import flat
from kernmill.compiler.passes.place import covers
from kernmill.compiler.specs import OPS
from kernmill.compiler.specs.indices import RECORDER, expect
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, Real, Storage, View, temporary


@dataclass(frozen=True)
class Generated(Lowered):
    writes: tuple[tuple[int, bool], ...]  # As `Write`s, with positions among `storages`.
    faults: tuple[str, ...]


def storages(call: Call) -> list[Storage]:
    return list(dict.fromkeys([*(view.storage for view in call.views()), STATUS]))


def inputs(call: Call) -> list[Any]:
    """What a call's function takes: views that cover their storages, `Real`s and symbols."""
    return list(dict.fromkeys(each for name in call.args for each in _inputs(call, name)))


def description(call: Call, replaceable: Collection[Storage]) -> str:
    """Equal for calls that one function serves."""

    def show(value: Any) -> Any:
        if isinstance(value, Packed):
            return value.type, *map(show, value.buffers)
        if not isinstance(value, View):
            return value
        storage = value.storage
        memory = storages(call).index(storage), storage.shape, storage in replaceable
        return memory, value.type, value.strides, value.offset

    return f"{call.op}{ {name: show(value) for name, value in call.args.items()} }"


def generate(call: Call, replaceable: Collection[Storage], name: str) -> Generated:
    operands = inputs(call)
    memory = Memory(call.op if call.op in OPS else "indexing", replaceable)

    def body(*values: Any) -> list[Tensor]:
        memory.inputs.update(zip(operands, values, strict=True))
        RECORDER.set(memory)  # A trace has a context of its own.
        (_define if call.op in OPS else _copy)(call, memory)
        return memory.results

    lowered = forms.lower(body, list(map(_as_traced, operands)), name, call.op)
    writes = tuple((storages(call).index(storage), whole) for storage, whole in memory.writes)
    return Generated(**vars(lowered), writes=writes, faults=tuple(memory.faults))


def _as_traced(operand: Any) -> Any:
    """Bytes are only moved or masked, and torch-mlir mishandles unsigned ones."""
    is_bytes = isinstance(operand, View) and operand.dtype == "u8"
    return temporary("i8", *operand.shape) if is_bytes else operand


def _inputs(call: Call, name: str) -> Iterator[Any]:
    sizes = [operand := call[name]]
    if isinstance(operand, Real):
        yield operand
    elif isinstance(operand, Packed):
        yield from operand.buffers
    elif isinstance(operand, View):
        sizes = [*operand.shape, *operand.strides, operand.offset]
        is_table = name == "source" and call["indices"] and not call["scatter"]
        if name not in (OPS[call.op].results if call.op in OPS else call.writes):
            yield operand if covers(operand) and not is_table else flat(operand.storage)
    for size in sizes:
        yield from sorted(getattr(size, "free_symbols", ()), key=str)


def _define(call: Call, memory: Memory) -> None:
    op, args = OPS[call.op], {}
    for name, operand in call.args.items():
        if name in op.writes and operand is not None:
            args[name] = memory.draft(operand)
        elif name not in op.results:
            args[name] = memory.value(operand)
    results = op.definition(**args)
    memory.commit()
    results = results if isinstance(results, tuple) else [results] * (results is not None)
    for name, result in zip(op.results_of(call.args), results, strict=True):
        memory.write(call[name], result)


def _copy(call: Call, memory: Memory) -> None:
    """What compiler/frontend/indexing.py asks of the copy kernel."""
    source, destination = call["source"], call["destination"]
    if not call["indices"]:
        memory.write(destination, memory.value(source))
        return
    table = destination if call["scatter"] else source
    places = memory.places(table)
    for n in range(call["indices"]):
        limit, step = (memory.size(call[f"{name}{n}"]) for name in ("limit", "step"))
        index = memory.value(call[f"index{n}"]).long()
        index = index.where(index >= 0, index + limit) if call["wraps"] else index
        inside = expect((index >= 0) & (index < limit), "index", "a position on its axis")
        places = (places + index.int() * step).where((places >= 0) & inside, -1)
    if call["scatter"]:
        memory.scatter(table.storage, places, memory.value(source))
    else:
        found = memory.value(flat(table.storage))[places.long()]
        memory.write(destination, found.masked_fill(places < 0, 0))
