"""Stage 6: writes an entry point, in which microkernels and generated code follow one another.

Every microkernel dispatch is tied to the status block. That orders them, and keeps them alive,
although IREE cannot see the memory that they take by address.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernmill.compiler.backend import spill
from kernmill.compiler.backend.mlir import Body, Value
from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes.place import Placement
from kernmill.compiler.passes.select import kernel_for
from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real, Storage, View
from kernmill.templates.render import Site, render
from kernmill.templates.symbolic import least, most, plain, symbol

if TYPE_CHECKING:  # direct.py needs this module on machines without torch-mlir.
    from kernmill.compiler.backend.lower import Lowered

_STATUS = Value("%status", "tensor<64xi8>")

Step = Region | tuple[Call, list[Site]]


@dataclass(frozen=True)
class EntryPoint:
    lines: list[str]
    spans: tuple[str, ...]
    inputs: dict[str, str]  # The integer arguments' names in MLIR, for those that it uses.


def instantiate(graph: Graph, placement: Placement, target: Target) -> Iterator[Step]:
    """Render the launches of each call."""
    for step in placement.steps:
        if isinstance(step, Region):
            yield step
            continue
        kernel, _ = kernel_for(step, target, graph.kernel)
        assert kernel is not None
        launches = (x for x in kernel.launches(step, target) if plain(x.when * x.units) != 0)
        yield step, [render(launch, target) for launch in launches]


def sites_of(steps: Iterable[Step]) -> list[Site]:
    return [site for step in steps if not isinstance(step, Region) for site in step[1]]


def as_dispatched(steps: Iterable[Step], target: Target) -> Iterator[Step]:
    """The steps as IREE runs them."""
    for step in steps:
        if isinstance(step, Region):
            yield step
        else:
            yield step[0], [each for site in step[1] for each in spill.dispatches(site, target)]


def write_entry(
    steps: list[Step],
    placement: Placement,
    inputs: list[str],
    lowered: Callable[[Region], "Lowered"],
    target: Target,
) -> EntryPoint:
    writer = _Writer(Body(inputs), target)
    last_write = {storage: n for n, site in enumerate(sites_of(steps)) for storage in site.written}
    done = 0
    for step in steps:
        if isinstance(step, Region):
            writer.call(step, lowered(step))
            continue
        for site in step[1]:
            writer.dispatch(site, {s for s in site.temporaries if last_write.get(s, -1) >= done})
            done += 1
    writer.finish(placement.generated_results)
    return writer.entry_point(writer.spans)


class RegionWriter:
    """Calls generated code, and knows the tensor that each storage holds."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.spans: list[str] = []
        self._values: dict[Storage, Value] = {}  # The latest version of each.
        self._borrowed: dict[Storage, None] = {}  # The caller's buffers that regions read.

    def entry_point(self, spans: list[str]) -> EntryPoint:
        used = {name: value for name, value in self.body.inputs.items() if name in self.body.used}
        return EntryPoint(self.body.lines, tuple(spans), used)

    def _allocate(self, storage: Storage) -> Value:
        value = self.body.tensor("", storage.dtype, [most(View.whole(storage).size, 1)])
        return value._replace(name=self.body.emit(f"flow.tensor.alloca : {value.sized}"))

    def call(self, region: Region, function: "Lowered") -> None:
        self._borrowed |= {view.storage: None for view in region.views() if view.storage.name}
        for output, result in zip(
            region.outputs, self._invoke(function, region.inputs), strict=True
        ):
            value = self.body.tensor("", output.storage.dtype, output.storage.shape)
            self._values[output.storage] = value._replace(name=self._cast(result, value.type).name)

    def _invoke(self, function: "Lowered", inputs: list[Any]) -> list[Value]:
        operands = (
            self._cast(self._operand(operand), kind).name
            for operand, kind in zip(inputs, function.argument_types, strict=True)
        )
        takes, gives = ", ".join(function.argument_types), ", ".join(function.result_types)
        call = f"func.call @{function.name}({', '.join(operands)}) : ({takes}) -> ({gives})"
        name = self.body.emit(call, len(function.result_types))
        return [Value(f"{name}#{n}", kind) for n, kind in enumerate(function.result_types)]

    def _cast(self, value: Value, kind: str) -> Value:
        if value.type == kind:
            return value
        return Value(self.body.emit(f"tensor.cast {value.name} : {value.type} to {kind}"), kind)

    def _operand(self, operand: Any) -> Value:
        """A view is all of its storage: see passes/place.py."""
        body = self.body
        if isinstance(operand, Real):
            number = body.pure(f"arith.bitcast {body.word(operand.bits)} : i32 to f32")
            empty = f"{body.emit('tensor.empty() : tensor<f32>')} : tensor<f32>"
            filled = body.emit(f"linalg.fill ins({number} : f32) outs({empty}) -> tensor<f32>")
            return Value(filled, "tensor<f32>")
        if not isinstance(operand, View):
            return Value(body.pure(f"arith.index_cast {body.index(operand)} : index to i64"), "i64")
        storage = operand.storage
        if storage not in self._values:
            obtain = self._import if storage.name else self._allocate
            self._values[storage] = obtain(storage)
        return self._reshape(self._values[storage], body.tensor("", operand.dtype, operand.shape))

    def _reshape(self, value: Value, wanted: Value) -> Value:
        if (value.type, value.dims) == (wanted.type, wanted.dims):
            return value
        reshape = f"flow.tensor.reshape {value.name} : {value.sized} -> {wanted.sized}"
        return wanted._replace(name=self.body.emit(reshape))

    def _import(self, storage: Storage) -> Value:
        value = self.body.tensor("", storage.dtype, storage.shape)
        span = self._new_span(str(storage.name))
        name = self.body.emit(f"hal.tensor.import {span} : !hal.buffer -> {value.sized}")
        return value._replace(name=name)

    def _new_span(self, name: str) -> str:
        self.spans.append(name)
        return f"%span{len(self.spans) - 1}"

    def _store(self, stored: list[tuple[Value, str]]) -> None:
        """Put values in the caller's buffers, and take all temporaries from its scratch."""
        body, kept = self.body, []
        for value, buffer in stored:
            # IREE copies a result unless it sees that its sizes are those of the buffer.
            value = body.with_own_dims(value)
            kind = value.sized
            name = body.emit(f"hal.tensor.alias {value.name} : {kind} to {buffer} : !hal.buffer")
            name = body.emit(f"hal.tensor.transients {name} : {kind} from %scratch : !hal.buffer")
            kept.append(value._replace(name=name))
        # IREE folds `x.clone()` to x, and lets a kernel update that unless x is still in use.
        kept += (self._values[storage] for storage in self._borrowed)
        names, types = ", ".join(v.name for v in kept), ", ".join(v.type for v in kept)
        body.emit(f"util.optimization_barrier {names} : {types}", len(kept))


class _Writer(RegionWriter):
    def __init__(self, body: Body, target: Target) -> None:
        super().__init__(body)
        imported = body.emit(f"hal.tensor.import consume %status : !hal.buffer -> {_STATUS.type}")
        self._status, self._target = _STATUS._replace(name=imported), target

    def dispatch(self, site: Site, still_written: set[Storage]) -> None:
        """A temporary is tied until its last write, or IREE would copy it to keep an old value."""
        body, status = self.body, self._status
        for storage in site.temporaries:
            if storage not in self._values:
                self._values[storage] = self._allocate(storage)
        bound = [self._values[storage] for storage in site.temporaries]
        tied = [storage for storage in site.temporaries if storage in still_written]
        words = [body.word(word.value, word.high) for word in site.words]
        if self._target.device == "cpu":
            count = least(symbol("cpu.workgroups"), site.workers)
        else:
            count = most(site.words[0].value, site.launch.cluster)  # IREE refuses an empty grid.
        operands = ", ".join([status.name, *(value.name for value in bound), *words])
        types = ", ".join([status.type, *(value.sized for value in bound), *["i32"] * len(words)])
        kept = [status, *(self._values[storage] for storage in tied)]
        results = ", ".join(value.name + value.dim_list for value in kept)
        callee = f"@{site.name}_executable::@{self._export(site)}[{body.index(count)}]"
        dispatch = f"flow.dispatch {callee}({operands}) : ({types}) -> ({results})"
        name = body.emit(dispatch, len(kept))
        self._status = status._replace(name=f"{name}#0")
        for number, storage in enumerate(tied, 1):
            self._values[storage] = self._values[storage]._replace(name=f"{name}#{number}")

    def _export(self, site: Site) -> str:
        return f"{site.name}_shim" if self._target.device == "cpu" else site.name

    def finish(self, generated_results: dict[Storage, str]) -> None:
        stored = [(self._values[s], self._new_span(name)) for s, name in generated_results.items()]
        self._store([(self._status, "%status"), *stored])
