"""Fuses all that some values of a region need into the scalar body of one loop nest.

A first pass goes back from those values, and finds the indices at which each other one is wanted.
What would be computed too often ends that search, and has to be stored by an earlier nest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch

from kernmill.compiler.backend.loop_body import LOAD, POSITION, REDUCE, Body, is_short
from kernmill.compiler.backend.scalar_body import TRANSCENDENTAL
from kernmill.compiler.graph import Ref, Region
from kernmill.compiler.passes.loops import indices
from kernmill.compiler.passes.loops.indices import Axis, Domain, Index, Split, is_view, variables
from kernmill.templates.operands import View, dense_strides
from kernmill.templates.symbolic import Size, plain

aten = torch.ops.aten
_REDUCTIONS = {aten.sum.dim_IntList: "Sum", aten.prod.dim_int: "Product"}
_REDUCTIONS |= {aten.amax.default: "Largest", aten.amin.default: "Least"}
_OPERATORS = {"Add": aten.add.Tensor, "Mul": aten.mul.Tensor, "div": aten.div.Tensor_mode}
_GATHER, _CAT, _ARANGE = aten.embedding.default, aten.cat.default, aten.arange.default
# In additions. A value is stored once recomputing it would cost more than `_WORTH_STORING`.
_COSTS = {"div": 4, "sqrt": 4, "embedding": 8, "scalar_tensor": 0, "arange": 0}
_COSTS |= {op._opname: 12 for op in TRANSCENDENTAL}
_WORTH_STORING, _WORTH_BROADCASTING = 48, 12
_MOST_INDICES, _MOST_OPERANDS, _MOST_STEPS = 4, 16, 3

Element = tuple[Ref, Index]


class Root(NamedTuple):
    value: Ref
    destination: View


class _ByRows(Exception):
    """Each result is made of the reduction of a row, which has this length."""


def fused(
    region: Region, roots: list[Root], stored: Mapping[Ref, View], repeats: Counter[Ref]
) -> "Nest":
    """The roots have one shape. `repeats` counts the earlier nests that compute a value."""
    splits, row_length = dict[Axis, Size](), None
    while True:
        try:
            return Nest(region, roots, stored, repeats, Domain(splits), row_length)
        except Split as split:
            splits.update([split.args])
        except _ByRows as rows:
            (row_length,) = rows.args


class Nest:
    """Its inner axis is the one along which vectors lie, or a GPU's threads."""

    def __init__(
        self,
        region: Region,
        roots: list[Root],
        stored: Mapping[Ref, View],
        repeats: Counter[Ref],
        domain: Domain,
        row_length: Size | None,
    ) -> None:
        self._region, self._roots, self._stored, self._repeats = region, roots, stored, repeats
        self._domain, self._index = domain, domain.span(roots[0].destination.shape)
        self._axes = list(domain.extents)  # Those of the results.
        self._is_by_rows = row_length is not None
        self._inner = self._axes[-1] if self._axes else None
        if self._is_by_rows or not self._inner:
            self._inner = self._new_axis(row_length or 1)
        self._steps: list[Axis] = []  # Those of reductions that each lane makes by itself.
        self._reduced: dict[Element, Axis] = {}
        self._operands: dict[Element, list[Element]] = {}
        self.needs: list[Ref] = []  # To be stored before it.
        self._search()

    @property
    def computed(self) -> set[Ref]:
        return {value for value, _ in self._operands}

    def _new_axis(self, extent: Size) -> Axis:
        self._domain.extents[axis := indices.variable(f"r{len(self._domain.extents)}")] = extent
        return axis

    def _is_given(self, value: Ref) -> bool:
        return value.kind == "in" or value in self._stored

    def _search(self) -> None:
        region, roots = self._region, [root.value for root in self._roots]
        values = self._values = region.ancestors(roots, known=self._stored)
        costs, reading = self._costs(values), set[Ref]()  # Those that depend on memory.
        for value in values:
            if self._is_given(value) or not reading.isdisjoint(region.operands(value)):
                reading.add(value)
        wanted = self._wanted = defaultdict[Ref, dict[Index, None]](dict)
        wanted.update({root: {self._index: None} for root in roots})
        breadth = len(wanted)  # The tensors that the nest would read if the search ended here.
        for value in reversed([value for value in values if not self._is_given(value)]):
            if not (asked := wanted.get(value)):
                continue
            widens = len(reading.intersection(region.operands(value))) > 1
            is_too_wide = widens and breadth + len(asked) - 1 > _MOST_OPERANDS
            is_stored = is_too_wide or self._is_dear(value, costs[value])
            if (is_stored and {*roots} != {value}) or not self._fits(value):
                self.needs.append(value)
                continue
            breadth -= len(asked) * (value in reading)
            for index in asked:
                self._operands[value, index] = operands = self._sources(value, index)
                for operand, at in operands:
                    breadth += operand in reading and at not in wanted[operand]
                    wanted[operand][at] = None

    def _costs(self, values: list[Ref]) -> dict[Ref, int]:
        """Of one element: the longest chain of work that it does not share with its neighbours."""
        region, costs = self._region, dict.fromkeys(values, 0)
        for value in (value for value in values if not self._is_given(value)):
            instruction, size = region.instructions[value.number], math.prod(region.shape_of(value))
            own = 0 if is_view(region, value) else _COSTS.get(instruction.name, 1)
            own += 2 * _WORTH_STORING * (instruction.function in _REDUCTIONS)
            unshared = (
                costs[operand]
                for operand in region.operands(value)
                if instruction.function is _CAT or math.prod(region.shape_of(operand)) == size
            )
            costs[value] = own + max(unshared, default=0)
        return costs

    def _is_dear(self, value: Ref, cost: int) -> bool:
        """Whether it would be computed too often."""
        asked = self._wanted[value]
        if is_view(self._region, value) or cost <= 2:
            return False
        repeats = len(asked) - 1 + self._repeats[value]
        used = variables(*(position for index in asked for position in index))
        is_broadcast = not used.issuperset(self._axes) and not used.isdisjoint(
            [self._inner, *self._steps]
        )
        is_wasted = is_broadcast and cost > _WORTH_BROADCASTING
        return len(asked) > _MOST_INDICES or repeats * cost > _WORTH_STORING or is_wasted

    def _fits(self, value: Ref) -> bool:
        """Whether the nest can have the loop of a reduction. Any other value fits."""
        if self._region.instructions[value.number].function not in _REDUCTIONS:
            return True
        shape, axis = self._reduction(value)
        used = [variables(*index) for index in self._wanted[value]]
        if not _runs_across_lanes(shape, axis):
            has_room = len(self._steps) + len(used) <= _MOST_STEPS
            return has_room and all(axes.issuperset(self._axes) for axes in used)
        if not (self._is_by_rows or self._reduced) and used == [set(self._axes)]:
            raise _ByRows(shape[axis])
        is_outside = all(axes.isdisjoint([self._inner, *self._steps]) for axes in used)
        return is_outside and shape[axis] == self._domain.extents[self._inner]

    def _reduction(self, value: Ref) -> tuple[Index, int]:
        """The shape of its operand, and the one axis that it reduces."""
        x, axes, _ = self._region.instructions[value.number].args
        return self._region.shape_of(x), axes if isinstance(axes, int) else axes[0]

    def _sources(self, value: Ref, index: Index) -> list[Element]:
        region = self._region
        function, args, _ = region.instructions[value.number]
        if is_view(region, value):
            return [self._domain.source(region, value, index)]
        if function in _REDUCTIONS:
            shape, axis = self._reduction(value)
            along = self._inner
            if not _runs_across_lanes(shape, axis):
                self._steps.append(along := self._new_axis(shape[axis]))
            self._reduced[value, index] = along
            return [(args[0], (*index[:axis], along, *index[axis:]))]
        if function is _CAT:
            return self._parts(args[0], args[1], index)
        if function is _GATHER:
            if not self._is_given(table := self._base(args[0])):
                self.needs.append(table)
            return [(args[1], index[:-1])]
        operands = [] if function is _ARANGE else region.operands(value)
        return [(each, indices.broadcast(index, region.shape_of(each))) for each in operands]

    def _parts(self, parts: list[Ref], axis: int, index: Index) -> list[Element]:
        """Of a `cat`. Unless one is known, each is computed, out of its range too."""
        found, start = [], 0
        for part in parts:
            position, size = index[axis] - start, self._region.shape_of(part)[axis]
            found.append((part, (*index[:axis], plain(position), *index[axis + 1 :])))
            if self._domain.is_within(position, size):
                return found[-1:]
            start += size
        return found

    def _base(self, value: Ref) -> Ref:
        while is_view(self._region, value) and not self._is_given(value):
            value = self._region.operands(value)[0]
        return value

    def body(self) -> Body:
        """Once nothing more is needed."""
        extents = self._domain.extents
        outer = [axis for axis in self._axes if axis != self._inner]
        body = self._body = Body(extents, outer, self._steps, self._inner, self._is_by_rows)
        self._gathered: dict[Axis, Ref] = {}
        made: dict[Element, Ref] = {}
        for value in self._values:
            for index in self._wanted.get(value, ()):
                if self._is_given(value):
                    made[value, index] = self._load(value, index)
                    continue
                body.origin = self._region.origins[value]
                operands = [made[each] for each in self._operands[value, index]]
                made[value, index] = self._compute(value, index, operands)
        for value, destination in self._roots:
            access, _ = self._domain.access(destination, self._index)
            body.stores.append((access, made[value, self._index]))
        return body

    def _compute(self, value: Ref, index: Index, operands: list[Ref]) -> Ref:
        region, body = self._region, self._body
        instruction, dtype = region.instructions[value.number], region.dtype_of(value)
        if is_view(region, value):
            return operands[0]
        if kind := _REDUCTIONS.get(instruction.function):
            return body.emit(REDUCE, dtype, *operands, kind=kind, axis=self._reduced[value, index])
        if instruction.function is _ARANGE:
            return self._integer(index[0])
        if instruction.function is _GATHER:
            return self._gather(instruction.args[0], *operands)
        if instruction.function is _CAT:
            result, axis = operands[0], instruction.args[1]
            for (_, at), part in zip(self._operands[value, index][1:], operands[1:], strict=True):
                result = body.emit(aten.where.self, dtype, self._at_most(0, at[axis]), part, result)
            return result
        remaining = iter(operands)
        args, _ = instruction.arguments(lambda _: next(remaining))
        return body.emit(instruction.function, dtype, *args)

    def _gather(self, table: Ref, position: Ref) -> Ref:
        """A table is [size, 1]. The position is in range, but for an empty one or in a `cat`."""
        self._gathered[name := indices.variable(str(position))] = position
        checks, index = [(name, self._region.shape_of(table)[0])], (name, 0)
        while not self._is_given(table):
            table, index = self._domain.source(self._region, table, index)
        return self._load(table, index, checks)

    def _load(self, value: Ref, index: Index, checks: list[tuple[Size, Size]] | None = None) -> Ref:
        """Where an index may be out of range, nothing is read."""
        body, domain = self._body, self._domain
        view = self._stored[value] if value in self._stored else self._region.inputs[value.number]
        if not isinstance(view, View):
            return body.input(view)
        access, rest = domain.access(view, index)
        if checks is None:
            pairs = zip(index, view.shape, strict=True)
            checks = [pair for pair in pairs if not domain.is_within(*pair)]
            if view.is_dense and len(checks) > 1:  # One check is cheaper, and its divisions cancel.
                position = indices.flat(index, dense_strides(view.shape))
                checks = [(position.expand(), view.size)]
        if not checks and rest == 0:
            return body.emit(LOAD, view.dtype, access=access)
        truths = [self._at_most(*pair) for at, n in checks for pair in ((0, at), (at, n - 1))]
        both = lambda a, b: body.emit(aten.bitwise_and.Tensor, "bool", a, b)  # noqa: E731
        is_inside = reduce(both, truths or [self._at_most(0, 0)])
        return body.emit(LOAD, view.dtype, self._integer(rest), is_inside, access=access)

    def _at_most(self, a: Size, b: Size) -> Ref:
        return self._body.emit(aten.le.Tensor, "bool", self._integer(a), self._integer(b))

    def _integer(self, expression: Any) -> Ref:
        body = self._body
        if not variables(expression):
            size = plain(expression)
            number = size if isinstance(size, int) else body.input(size)
            return body.emit(aten.scalar_tensor.default, "i64", number)
        if expression.is_Symbol:
            return self._gathered.get(expression) or body.emit(POSITION, "i64", axis=expression)
        op = _OPERATORS[type(expression).__name__]
        return reduce(lambda a, b: body.emit(op, "i64", a, b), map(self._integer, expression.args))


def _runs_across_lanes(shape: Index, axis: int) -> bool:
    """Otherwise each lane has a result of its own, and takes the terms in steps."""
    length, after = shape[axis], plain(math.prod(shape[axis + 1 :]))
    return not is_short(length) and is_short(after)
