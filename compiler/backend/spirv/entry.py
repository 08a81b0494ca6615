"""Writes an entry point in which all memory is IREE's: tensors, and scatters that update them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

from kernmill.compiler.backend import signature
from kernmill.compiler.backend.entry import EntryPoint, RegionWriter
from kernmill.compiler.backend.lower import Lowered, lower
from kernmill.compiler.backend.mlir import Body, Value
from kernmill.compiler.backend.spirv import dispatches, generate
from kernmill.compiler.backend.spirv.memory import STATUS
from kernmill.compiler.backend.spirv.operands import flat, on_device
from kernmill.compiler.graph import Region
from kernmill.compiler.passes.place import place
from kernmill.compiler.passes.select import Selection
from kernmill.runtime.artifact.manifest import Signature
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View
from kernmill.templates.symbolic import substitute

# Takes a description of a function, and what lowers it under a name if it is new.
Define = Callable[[str, Callable[[str], Lowered]], Lowered]


def write_entry(selection: Selection, define: Define) -> tuple[EntryPoint, Signature, list[str]]:
    """The last result lists the messages of its faults."""
    graph = selection.graph
    placement = place(graph)
    moving = signature.moving_inputs(graph, placement)
    writer = _Writer(_Body([*moving, *signature.fixed_inputs(graph)]), moving, define)
    for step in placement.steps:
        if isinstance(step, Region):
            writer.region(step)
        else:
            writer.generate(on_device(step, graph))
    entry = writer.finish(placement.generated_results)
    sizes = signature.dynamic_sizes(graph)
    idle = [size for size in sizes if all(_is_idle(step, size) for step in placement.steps)]
    described = replace(
        signature.describe(graph, placement, [], entry, selection.choices),
        spans=(),
        idle_if_zero=tuple(idle),
        never_zero=tuple(size for size in sizes if size not in idle),
    )
    return entry, described, writer.faults


def _is_idle(step: Call | Region, size: str) -> bool:
    """Whether a step changes nothing when a size is zero."""
    if isinstance(step, Region):
        views = [View.whole(output.storage) for output in step.outputs]
    else:
        views = signature.destinations(step) or [step[name] for name in step.writes]
    return all(substitute(view.size, size, 0) == 0 for view in views)


class _Body(Body):
    elements: ClassVar = Body.elements | {"fp8": "f8E4M3FN"}


class _Writer(RegionWriter):
    def __init__(self, body: Body, moving: list[str], define: Define) -> None:
        super().__init__(body)
        self.faults: list[str] = []
        self._buffers = [
            name.removesuffix(".address") for name in moving if name.endswith(".address")
        ]
        self._define, self._written = define, dict[Storage, None]()

    def region(self, region: Region) -> None:
        make = partial(lower, region, finish=dispatches.form)
        self.call(region, self._define(region.body(), make))

    def generate(self, call: Call) -> None:
        inputs = generate.inputs(call)
        # IREE orders the reads and writes of a caller's buffer only through a scatter.
        read = {*self._values, *(view.storage for view in inputs if isinstance(view, View))}
        replaceable = {s for s in generate.storages(call) if not s.name or s not in read}
        make = partial(generate.generate, call, replaceable)
        function = self._define(generate.description(call, replaceable), make)
        assert isinstance(function, generate.Generated)
        results = iter(self._invoke(function, inputs))
        self.faults += function.faults
        for position, whole in function.writes:
            self._written[storage := generate.storages(call)[position]] = None
            if whole:
                self._values[storage] = self.body.with_own_dims(next(results))
            else:
                self._scatter(storage, next(results), next(results), next(results))

    def _scatter(self, storage: Storage, values: Value, places: Value, mask: Value) -> None:
        table = self._operand(flat(storage))
        element = self.body.elements.get(storage.dtype, storage.dtype)
        name = self.body.emit(
            "iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)"
            f" ins({values.name}, {places.name}, {mask.name}"
            f" : {values.type}, {places.type}, {mask.type}) outs({table.name} : {table.type}) {{\n"
            f"^store(%new: {element}, %old: {element}):\n"
            f"  iree_linalg_ext.yield %new : {element}\n"
            f"}} -> {table.type}"
        )
        self._values[storage] = table._replace(name=name)

    def _import(self, storage: Storage) -> Value:
        value = self.body.tensor("", storage.dtype, storage.shape)
        buffer = self._new_span(str(storage.name))
        name = self.body.emit(f"hal.tensor.import consume {buffer} : !hal.buffer -> {value.sized}")
        return value._replace(name=name)

    def _new_span(self, name: str) -> str:
        return "%status" if name == STATUS.name else f"%span{self._buffers.index(name)}"

    def finish(self, generated_results: dict[Storage, str]) -> EntryPoint:
        names = {storage: storage.name for storage in self._written if storage.name}
        names |= generated_results
        self._store(
            [(self._values[storage], self._new_span(name)) for storage, name in names.items()]
        )
        return self.entry_point(self._buffers)
