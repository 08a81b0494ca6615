"""Turns regions into calls of one microkernel template, each a loop nest with a printed body."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from kernmill.compiler.backend.loop_body import is_short
from kernmill.compiler.frontend.indexing import is_plain_copy
from kernmill.compiler.graph import Graph, Ref, Region
from kernmill.compiler.passes.loops.nest import Nest, Root, fused
from kernmill.targets import Target
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View, temporary

_MOST_ROOTS = 4


def as_loops(graph: Graph, target: Target) -> Graph:
    steps, uses, written = list[Call | Region](), graph.uses(), graph.last_writes()
    pending, nonempty = graph.steps[::-1], list(graph.nonempty)
    while pending:
        if isinstance(step := pending.pop(), Call):
            steps.append(step)
            continue
        nonempty += step.tensor_sizes()
        inputs = [_densely(graph, given, written) for given in step.inputs]
        schedule = _Schedule(replace(step, inputs=inputs), target)
        copy = pending[-1] if pending else None
        if is_plain_copy(copy) and uses[copy["source"].storage] == 1 and schedule.takes(copy):
            pending.pop()
        steps += schedule.calls()
    return replace(graph, steps=steps, nonempty=nonempty)


def _densely(graph: Graph, view: Any, written: Container[Storage]) -> Any:
    """An argument with short rows is made contiguous, so that a vector may run across them."""
    if not isinstance(view, View) or len(view.shape) < 2 or not is_short(view.shape[-1]):
        return view
    is_whole = view == graph.arguments.get(view.storage.name or "")
    if not is_whole or view.storage in written or view in graph.pinned:
        return view
    graph.flag(view.storage, dense=True)
    return View.whole(view.storage)


class _Schedule:
    """A region's nests, in order."""

    def __init__(self, region: Region, target: Target) -> None:
        self._region, self._holds = region, target.is_cpu
        self._roots = [Root(o.value, View.whole(o.storage)) for o in region.outputs]
        self._homes = dict(self._roots)  # Where a value goes if it is stored.
        self._stored: dict[Ref, View] = {}
        self._filled: set[View] = set()
        self._repeats: Counter[Ref] = Counter()
        self._copy: Call | None = None

    def takes(self, copy: Call) -> bool:
        """A copy of one of the results, as in `x += y`. It is left out where that is safe."""
        if any(root.destination == copy["source"] for root in self._roots):
            self._copy = copy
        return self._copy is not None

    def calls(self) -> Iterator[Call]:
        groups, copied = defaultdict[object, list[Root]](list), None
        for root in self._roots:
            if self._copy and root.destination == self._copy["source"]:
                copied = root
            else:
                groups[root.destination.shape].append(root)
        for roots in groups.values():
            for first in range(0, len(roots), _MOST_ROOTS):
                yield from self._store(roots[first : first + _MOST_ROOTS])
        if self._copy and copied:
            yield from self._in_place(copied, self._copy)

    def _in_place(self, root: Root, copy: Call) -> Iterator[Call]:
        while (nest := self._nest([Root(root.value, copy["destination"])])).needs:
            yield from self._store(*self._needs(nest))
        if not (body := nest.body()).reads_what_it_overwrites():
            yield body.call(self._holds)
        else:
            yield from (*self._store([root]), copy)

    def _store(self, *groups: list[Root]) -> Iterator[Call]:
        """The last group first."""
        pending = list(groups)
        while pending:
            if not (roots := [r for r in pending[-1] if r.destination not in self._filled]):
                pending.pop()
            elif (nest := self._nest(roots)).needs:
                pending += self._needs(nest)
            else:
                yield nest.body().call(self._holds)
                self._repeats.update(nest.computed)
                self._filled.update(root.destination for root in roots)
                self._stored.update(root for root in roots if root.value.kind == "value")

    def _nest(self, roots: list[Root]) -> Nest:
        return fused(self._region, roots, self._stored, self._repeats)

    def _needs(self, nest: Nest) -> Iterator[list[Root]]:
        for value in sorted(nest.needs, reverse=True):
            dtype, shape = self._region.dtype_of(value), self._region.shape_of(value)
            yield [Root(value, self._homes.setdefault(value, temporary(dtype, *shape)))]
