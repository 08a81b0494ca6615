"""Traces a function under watch, and refuses it if no guard could make the trace right."""

from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from kernmill._jit.arguments import LEAF, OBJECT, join, split
from kernmill._jit.compiled import Compiled
from kernmill._jit.grad_mode import GradMode
from kernmill._jit.guard import Guard
from kernmill._jit.questions import Questions
from kernmill._jit.state import Place, State
from kernmill._jit.views import ResultViews
from kernmill._jit.watch import Watch
from kernmill.compiler.graph import Graph
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.call import arrays
from kernmill.targets import Target

_NO_ASSIGNMENT = (
    "which a compiled function cannot do: update a tensor in place, or return the new value. If it"
    " is set only once, call the function once without km.jit"
)


class Traced(NamedTuple):
    graph: Graph
    views: ResultViews
    guard: Guard
    state: dict[int, tuple[Any, Place]]  # What the guard returns, by id.
    strided: frozenset[str]  # The arguments that it took for not contiguous.
    disables_grad: bool  # It was called with grad, and runs all its ops without.


class Tracer(Compiled):
    """Its roots are the function, and then the objects among its arguments."""

    _compares = False  # Whether the function may ask if two of its arguments are one tensor.
    _asks = False  # Or for their types, or whether they require grad.

    def _answers(self, leaves: list[Any]) -> object:
        """What the function would be told about its arguments."""
        kinds = self._asks and tuple((type(x), getattr(x, "requires_grad", None)) for x in leaves)
        return self._compares and twins_among(leaves), kinds

    def _arguments(self, structure: Any, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names(structure), values, strict=False))

    def _trace(
        self, structure: Any, leaves: list[Any], roots: list[Any], target: Target, device: str
    ) -> Traced:
        """Traces again if arguments' strides or identities matter, or state had to settle."""
        arguments = self._arguments(structure, leaves)
        types, strided, unsettled = self._types(arguments), frozenset[str](), False
        families = set(map(arrays.family_of, leaves)) - {None}
        on = "cpu" if families and arrays.torch_family() not in families else device
        while True:
            watch, grad, asked = Watch(roots), GradMode(is_grad_enabled()), Questions(leaves)
            twins = self._compares and twins_among(leaves)
            try:
                body = partial(self._watched, watch, grad, asked, structure, twins)
                graph = self._graph_of(body, types, target, on, strided)
                if asked.about_grad:
                    watch.state.guard_grad()
                guard, state = _finish(watch.state)
            finally:
                assigned, drawn, names = watch.assigned, watch.state.drawn_from(), watch.state.names
                watch.forget()
            if drawn:
                raise UnsupportedError(f"{self._name} cannot draw random numbers, as from {drawn}")
            if watch.fetched:
                raise UnsupportedError(
                    f"{self._name} calls {watch.fetched}, which only its trace would do: call that"
                    " outside, and pass the value in"
                )
            if asked.about_result and grad.is_used and _any_requires_grad(leaves, state):
                raise UnsupportedError(
                    f"{self._name} asks whether a result requires grad, which a trace cannot know:"
                    " call it under torch.no_grad()"
                )
            if assigned:
                raise UnsupportedError(f"{self._name} changes {assigned}, {_NO_ASSIGNMENT}")
            if (changed := guard.change(roots)) and unsettled:
                raise UnsupportedError(
                    f"{self._name} changes {changed}, {_NO_ASSIGNMENT}. Or else another thread"
                    " keeps changing it, or it is local to a thread"
                )
            self._refuse_unseen(graph, names, arguments, on)
            self._compares |= watch.compares
            self._asks |= watch.asks_types or asked.about_grad
            matter = graph.contiguous & strided_among(arguments)
            if matter & strided:
                raise ArgumentError(
                    f"{self._name}: {min(matter & strided)}: expected a contiguous tensor, since"
                    " what the function does depends on its strides"
                )
            if not (changed or matter) and twins == (self._compares and twins_among(leaves)):
                disables_grad = is_grad_enabled() and not grad.is_used
                return Traced(graph, ResultViews(graph), guard, state, strided, disables_grad)
            strided, unsettled = strided | matter, unsettled or bool(changed)

    def _refuse_unseen(
        self, graph: Graph, names: set[str], arguments: dict[str, Any], device: str
    ) -> None:
        """What a call has and its trace lacks, if code with these `names` may need it."""
        affected = graph.autocast or ("is_autocast_enabled" in names and "what it does")
        if affected and torch.is_autocast_enabled(torch.device(device).type):
            raise UnsupportedError(
                f"{self._name}: km.jit does not apply autocast, which may change {affected}:"
                " convert the model, or call it with autocast disabled"
            )
        for name, value in arguments.items():
            if isinstance(value, Tensor) and (own := names & vars(value).keys()):
                raise UnsupportedError(
                    f"{self._name}: {name}.{min(own)}: a trace cannot read what was set on a tensor"
                    " argument: pass it as an argument of its own"
                )

    def _watched(
        self,
        watch: Watch,
        grad: GradMode,
        asked: Questions,
        structure: Any,
        twins: Any,
        *stand_ins: Any,
    ) -> Any:
        leaves = [stand_ins[n] for n in twins or range(len(stand_ins))]
        named = list(self._parts(structure))
        labels = [name for name, part in named if part is OBJECT]
        if unseen := [name for name in labels if name in self._dynamic]:
            raise ArgumentError(
                f"{self._name}: {unseen[0]}: expected tensors, or a list, tuple, NamedTuple or"
                " dict of them, since `dynamic` names it"
            )
        is_bound = self.forward is not self._function or hasattr(self._function, "__self__")
        with grad, asked.about(stand_ins), watch.watching():
            function, *objects = watch.add_roots(["self" if is_bound else self._name, *labels])
            for kind in {part[0] for _, part in named if part not in (LEAF, OBJECT)} - {None}:
                watch.add_class(kind)
            args, kwargs = join(structure, iter(leaves), iter(objects))
            results = function(*args, **kwargs)
        after: tuple[list[Any], list[Any]] = [], []
        is_same = split((args, kwargs), *after) == structure
        if not (is_same and all(map(is_, [*after[0], *after[1]], [*leaves, *objects]))):
            watch.assigned = "a list or a dict among its arguments"
        return results


def twins_among(leaves: list[Any]) -> tuple[int, ...] | Literal[False]:
    """If a tensor is given twice, where each leaf first occurs."""
    ids = [-n if isinstance(leaf, float) else id(leaf) for n, leaf in enumerate(leaves)]
    return len(set(ids)) < len(ids) and tuple(map(ids.index, ids))


def _any_requires_grad(leaves: list[Any], state: dict[int, tuple[Any, Place]]) -> bool:
    values = *leaves, *(value for value, _ in state.values())
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _finish(state: State) -> tuple[Guard, dict[int, tuple[Any, Place]]]:
    state.finish()
    return state.guard.finish([place.source for _, place in state.leaves.values()]), state.leaves


def strided_among(arguments: dict[str, Any]) -> set[str]:
    given = ((name, value) for name, value in arguments.items() if arrays.family_of(value))
    return {name for name, value in given if not arrays.is_dense(arrays.describe(name, value)[1])}
