"""Results that are views of an argument, or of each other.

An artifact returns whole tensors. So it is made to return the views' bases, and the views are taken
after each call.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernmill.compiler.frontend.views import restate
from kernmill.compiler.graph import Graph
from kernmill.errors import ArgumentError
from kernmill.runtime.artifact.manifest import TensorParameter
from kernmill.runtime.call import arrays
from kernmill.runtime.call.memo import Caller
from kernmill.runtime.expr import evaluate
from kernmill.runtime.program import Program
from kernmill.templates.operands import Storage, View
from kernmill.templates.symbolic import Size, to_expr


class ResultViews:
    """Changes a graph, before it is built, to return the bases."""

    def __init__(self, graph: Graph) -> None:
        self._name, self._parameters, self._returns = graph.name, graph.parameters, graph.returns
        names = [p.name if isinstance(p, TensorParameter) else None for p in graph.parameters]
        self._positions = {name: position for position, name in enumerate(names) if name}
        self._ordered = graph.ordered & self._positions.keys()
        counts = Counter(view.storage for view in set(graph.returned))
        self._views: dict[int, View] = {}
        for number, view in enumerate(graph.returned):
            if view.storage.name in self._positions:
                base = graph.arguments[view.storage.name]
            else:
                base = View.whole(view.storage) if counts[view.storage] > 1 else view
            if base != view and view.storage.name in (None, *self._positions):
                self._views[number], graph.returned[number] = view, base
        if self._views:
            graph.returns = ("list", *range(len(graph.returned)))

    def check(self, program: Program, values: Sequence[Any]) -> Caller:
        for name in sorted(self._ordered):
            if _is_permuted(arrays.describe(name, values[self._positions[name]])[1]):
                raise ArgumentError(
                    f"{self._name}: {name}: expected a contiguous tensor, since what the function"
                    " does depends on the order of its axes in memory"
                )
        call = program.check(self._name, values)
        if not self._views:
            return call
        facts = {name: arrays.describe(name, values[n])[1] for name, n in self._positions.items()}
        known: dict[Any, int] = {}  # As if all arguments were contiguous.
        for name, position in self._positions.items():
            declared: Any = self._parameters[position]
            known.update(zip(declared.type.shape, facts[name].shape, strict=True))
            for axis, stride in enumerate(arrays.dense_strides(facts[name].shape)):
                known[f"{name}.stride{axis}"] = stride
        takers = {
            number: _taker(view, known, facts.get(view.storage.name or ""))
            for number, view in self._views.items()
        }

        def call_and_view(values: Sequence[Any]) -> Any:
            results = call(values)
            for number, take in takers.items():
                results[number] = take(results[number])
            return _arrange(self._returns, results)

        return call_and_view


def _is_permuted(facts: arrays.Facts) -> bool:
    strides = [s for n, s in zip(facts.shape, facts.strides, strict=True) if n > 1 and s]
    return strides != sorted(strides, reverse=True)


def _taker(
    view: View, known: dict[str, int], argument: arrays.Facts | None
) -> Callable[[Any], Any]:
    def numbers(*sizes: Size) -> tuple[int, ...]:
        return tuple(evaluate(to_expr(size), known) for size in sizes)

    storage = Storage(view.dtype, numbers(*view.storage.shape))
    view = View(storage, numbers(*view.shape), numbers(*view.strides), *numbers(view.offset))
    if argument is None or arrays.is_dense(argument):
        return partial(_take, view, False)
    restated = restate(view, arrays.dense_strides(argument.shape), argument.strides)
    return partial(_take, restated or view, restated is None)  # Else torch's reshape copies too.


def _take(view: View, copies: bool, base: Any) -> Any:
    family: Any = arrays.family_of(base)
    if copies:
        return _take(view, False, base.contiguous() if family.has_gradients else family.dense(base))
    return family.view(base, view.shape, view.strides, view.offset)


def _arrange(returns: Any, results: list[Any]) -> Any:
    if returns is None or isinstance(returns, int):
        return None if returns is None else results[returns]
    kind, *items = returns
    if kind == "dict":
        return {key: _arrange(item, results) for key, item in items}
    arranged = [_arrange(item, results) for item in items]
    return tuple(arranged) if kind == "tuple" else arranged
