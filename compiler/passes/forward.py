"""Has steps read a view where it lies, in place of the copy of it that a region would make."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes.loops.indices import as_view, is_view
from kernmill.compiler.passes.place import covers, without_dead_values
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View

# The arguments that may be any view, by op, with the axes of which one must have stride 1.
_ROWS, _ANY = (-1,), ()
_STRIDED: dict[str, dict[str, tuple[int, ...]]] = {
    "matmul": {"a": _ROWS, "b": (-1, -2), "bias": _ROWS},
    "_attention": {"q": _ROWS, "k_cache": _ROWS, "v_cache": _ROWS, "mask": _ANY},
    "linear": {"x": _ROWS},
    "fused_linear": {"x": _ROWS},
    "sort": {"keys": _ROWS},
    "scan": {"x": _ROWS},
    "scatter": {"positions": _ANY, "values": _ANY},
    "copy": {"source": _ANY},
}


def forwarded(graph: Graph) -> Graph:
    graph = replace(graph, steps=without_dead_values(graph))
    readers, last_writes = defaultdict[Storage, list[Call | Region]](list), graph.last_writes()
    for step in graph.steps:
        for view in step.views():
            readers[view.storage].append(step)
    returned, sources = {view.storage for view in graph.returned}, dict[Storage, View]()

    def moved(operand: Any) -> Any:
        if not isinstance(operand, View) or (source := sources.get(operand.storage)) is None:
            return operand
        if operand == View.whole(operand.storage):
            return source
        return replace(operand, storage=source.storage, offset=operand.offset + source.offset)

    steps: list[Call | Region] = []
    for number, step in enumerate(graph.steps):
        if isinstance(step, Call):
            steps.append(replace(step, args={name: moved(v) for name, v in step.args.items()}))
            continue
        steps.append(region := _reading_views(replace(step, inputs=[*map(moved, step.inputs)])))
        for value, _, copy in region.outputs:
            source = region.inputs[value.number] if value.kind == "in" else None
            if not isinstance(source, View) or copy in last_writes:
                continue
            is_stable = last_writes.get(source.storage, -1) < number
            is_free = covers(source) and not source.storage.name and source.storage not in returned
            is_taken = all(_takes(reader, copy, source) for reader in readers[copy])
            if is_stable and is_taken and (is_free or copy not in returned):
                sources[copy] = source
                returned |= {source.storage} if copy in returned else set()
    graph = replace(graph, steps=steps, returned=[*map(moved, graph.returned)])
    return replace(graph, steps=without_dead_values(graph))


def _reading_views(region: Region) -> Region:
    """With each strided view of an input as an input."""
    views = (value for value in region.types if is_view(region, value))
    given = {value: view for value in views if (view := as_view(region, value))}
    return region.part(region.outputs, given)


def _takes(reader: Call | Region, copy: Storage, source: View) -> bool:
    views = [view for view in reader.views() if view.storage is copy]
    if not source.is_dense and any(view != View.whole(copy) for view in views):
        return False
    if isinstance(reader, Region):
        return True
    taken = [
        name
        for name, axes in _STRIDED.get(reader.op, {}).items()
        if reader[name] in views
        and (source.is_dense or not axes or any(source.strides[axis] == 1 for axis in axes))
    ]
    return len(taken) == len(views)
