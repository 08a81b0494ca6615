"""Stage 4: decides where results live, and what generated code may touch.

Microkernels take the caller's memory by address, so IREE neither sees nor copies it. Generated code
takes only whole, dense buffers: temporaries, and arguments that nothing writes. Any other view gets
there by the copy kernel, which is several times faster than a gather that IREE fuses.
"""

from dataclasses import dataclass, replace
from typing import Any

from kernmill.compiler.frontend.indexing import copy
from kernmill.compiler.graph import Graph, Region
from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.manifest import TensorParameter
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View, temporary


@dataclass(frozen=True)
class Placement:
    steps: list[Call | Region]
    results: list[Storage]
    generated_results: dict[Storage, str]  # Temporaries that IREE stores straight into a result.
    returns: Any


def place(graph: Graph) -> Placement:
    steps = without_dead_values(graph)
    regions = [step for step in steps if isinstance(step, Region)]
    written = {s[name].storage for s in steps if isinstance(s, Call) for name in s.writes}
    generated = {output.storage for region in regions for output in region.outputs}
    read_by_regions = {view.storage for region in regions for view in region.views()}

    tensors = [p.name if isinstance(p, TensorParameter) else None for p in graph.parameters]
    index_of = {graph.arguments[name]: index for index, name in enumerate(tensors) if name}
    results: list[Storage] = []
    generated_results: dict[Storage, str] = {}
    for view in graph.returned:
        if view in index_of:
            continue
        index_of[view], name = len(tensors) + len(results), f"result.{len(results)}"
        storage, result = view.storage, Storage(view.dtype, view.shape, name)
        free = storage.name is None and storage not in generated_results and covers(view)
        if free and storage in generated - written:
            generated_results[storage] = name
        elif free and storage not in generated | read_by_regions:
            storage.name = name
        else:
            steps.append(copy(view, View.whole(result)))
        results.append(result)

    placed: list[Call | Region] = []
    for step in steps:
        if isinstance(step, Region):
            for number, view in enumerate(step.inputs):
                if isinstance(view, View):
                    step.inputs[number] = _readable(graph, view, written, placed)
        placed.append(step)
    returns = _renumber(graph.returns, [index_of[view] for view in graph.returned])
    return Placement(placed, results, generated_results, returns)


def _readable(graph: Graph, view: View, written: set[Storage], steps: list[Call | Region]) -> View:
    """The view in a form that generated code can read. A copy is appended to `steps`."""
    storage = view.storage
    whole = view == graph.arguments.get(storage.name or "")
    if storage.name is None and covers(view):
        return view
    if whole and storage not in written:
        graph.flag(storage, dense=True)
        return view
    if view in graph.pinned or (whole and any(v.storage is storage for v in graph.pinned)):
        raise UnsupportedError(
            f"{storage.name or 'a tensor'} would be copied at every call: it is a cache or a"
            " weight, and plain torch ops read all of it. Index it first, or give those ops an"
            " argument of their own"
        )
    dense = temporary(view.dtype, *view.shape)
    steps.append(copy(view, dense))
    return dense


def covers(view: View) -> bool:
    """Whether the view is its whole storage, in order."""
    return view.is_dense and view.offset == 0 and view.size == View.whole(view.storage).size


def without_dead_values(graph: Graph) -> list[Call | Region]:
    """Keep of each region only the outputs that something else uses."""
    used, steps = {view.storage for view in graph.returned}, []
    for step in reversed(graph.steps):
        if isinstance(step, Region):
            outputs = [output for output in step.outputs if output.storage in used]
            if not outputs:
                continue
            step = replace(step, inputs=list(step.inputs), outputs=outputs)
        used.update(view.storage for view in step.views())
        steps.append(step)
    return steps[::-1]


def _renumber(returns: Any, indices: list[int]) -> Any:
    if isinstance(returns, tuple):
        return tuple(_renumber(item, indices) for item in returns)
    return indices[returns] if isinstance(returns, int) else returns
