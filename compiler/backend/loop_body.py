"""Prints the scalar body of a loop nest as C++, for templates/aten/loops.cc.j2.

Each statement stands in the outermost loop that it can. A value that two loops along a row need is
computed in both, unless it is dear and a CPU can hold it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import sympy

from kernmill.compiler.backend import scalar_body
from kernmill.compiler.graph import Ref, Region
from kernmill.runtime.dtypes import TensorType
from kernmill.templates.aten.loops import Loops
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real, View, Wide
from kernmill.templates.symbolic import Size, plain

if TYPE_CHECKING:
    from kernmill.compiler.passes.loops.indices import Access, Axis

# Primitives that only a body has.
POSITION = "position"  # (axis=)
LOAD = "load"  # (access=), or (offset, is_inside, access=)
REDUCE = "reduce"  # (term, kind=, axis=)

LONGEST_HELD = 1 << 18
_AT = "[&](const Place& at) INLINED {"
_Names = dict[Ref, str]


def is_short(size: Size) -> bool:
    """Whether an axis fills no vector."""
    return isinstance(size, int) and size < 16


class Body:
    """Values without axes, as functions of the positions along the nest's axes."""

    def __init__(
        self,
        extents: dict["Axis", Size],
        outer: list["Axis"],
        steps: list["Axis"],
        inner: "Axis",
        is_by_rows: bool,
    ) -> None:
        """With `is_by_rows`, each row has one result."""
        self.origin = ""  # The torch op that the next values are parts of.
        self.stores: list[tuple[Access, Ref]] = []
        self._extents, self._is_by_rows = dict(extents), is_by_rows
        self._outer, self._steps, self._inner = outer, steps, inner
        self._region, self._known = Region(), dict[Any, Ref]()
        self._varies: dict[Ref, set[Axis]] = {}  # The axes on which each value depends.
        self._args: dict[Any, str] = {}  # The name of each of the call's arguments.
        self._held: list[Ref] = []
        self._printed: Counter[Ref] = Counter()

    def input(self, number: Any) -> Ref:
        self._varies[ref := self._region.input(number)] = set()
        return ref

    def emit(self, function: Any, dtype: str, *args: Any, **options: Any) -> Ref:
        if (key := (function, dtype, repr(args), *options.values())) not in self._known:
            region = self._region
            ref = self._known[key] = region.add(function, *args, **options)
            region.types[ref], region.origins[ref] = TensorType(dtype, ()), self.origin
            axes = {axis for operand in region.operands(ref) for axis in self._varies[operand]}
            if function is LOAD:
                axes.update(axis for axis, _ in options["access"].strides)
            elif function is POSITION:
                axes.add(options["axis"])
            self._varies[ref] = axes - {options["axis"]} if function is REDUCE else axes
        return self._known[key]

    def _instructions(self, function: str) -> list[Any]:
        return [each for each in self._region.instructions if each.function is function]

    def reads_what_it_overwrites(self) -> bool:
        """Anywhere but at the element that it then stores."""
        return any(
            load.args or load.kwargs["access"] != access
            for load in self._instructions(LOAD)
            for access, _ in self.stores
            if load.kwargs["access"].storage is access.storage
        )

    def call(self, holds: bool) -> Call:
        """If it `holds`, it keeps what is dear to compute in scratch, between two loops."""
        reduced = [each.kwargs["axis"] for each in self._instructions(REDUCE)]
        if not (whole_rows := self._is_by_rows or self._inner in reduced):
            self._lengthen_rows()
        self._axes = [*self._outer, *self._steps, self._inner]
        lines, length = tuple(self._lines()), self._extents[self._inner]
        if holds and isinstance(length, int) and length <= LONGEST_HELD:
            repeated = (value for value, count in self._printed.items() if count > 1)
            self._held, self._printed = [*filter(self._is_worth_holding, repeated)][-2:], Counter()
            lines = tuple(self._lines())
        sizes = [self._extents[axis] for axis in self._axes]
        extents = tuple(str(n) if isinstance(n, int) else self._argument(Wide(n)) for n in sizes)
        loops = Loops(lines, extents, len(self._outer), whole_rows, len(self._held))
        args = {name: operand for operand, name in self._args.items()}
        writes = {self._args[self._view(access)]: None for access, _ in self.stores}
        return Call("loops", {**args, "loops": loops, "shape": tuple(sizes)}, tuple(writes))

    def _is_worth_holding(self, value: Ref) -> bool:
        is_dear = self._region.instructions[value.number].function in scalar_body.TRANSCENDENTAL
        return is_dear and self._varies[value].difference(self._outer) == {self._inner}

    def _lengthen_rows(self) -> None:
        """Joins axes that lie together in every tensor. A row that is still short gives way."""
        extents, outer = self._extents, self._outer
        accesses = [each.kwargs["access"] for each in self._instructions(LOAD)]
        accesses += (access for access, _ in self.stores)
        counted = {each.kwargs["axis"] for each in self._instructions(POSITION)}
        while outer and counted.isdisjoint([outer[-1], self._inner]):
            axis, length = outer[-1], extents[self._inner]
            if any(sympy.expand(a.stride(axis) - a.stride(self._inner) * length) for a in accesses):
                break
            extents[self._inner] = plain(length * extents[outer.pop()])
        longer = [axis for axis in outer if not is_short(extents[axis])]
        if longer and is_short(4 * extents[self._inner]):
            outer[outer.index(longer[-1])], self._inner = self._inner, longer[-1]

    def _lines(self) -> Iterator[str]:
        names, results = _Names(), [value for _, value in self.stores]
        yield from self._hoisted(results, self._inner, names)
        yield f"{'once' if self._is_by_rows else 'for_each'}(row, {_AT}"
        inside = [*self._statements(results, names), "return [=, &a]() INLINED {"]
        for access, value in self.stores:
            inside.append(f"  put{self._tensor(access)}, {names[value]});")
        yield from (f"  {line}" for line in (*inside, "};"))
        yield "});"

    def _hoisted(self, values: Iterable[Ref], axis: "Axis", names: _Names) -> Iterator[str]:
        """What a loop along an axis needs, and does not change in it."""
        inside, fixed, pending = set[Ref](), list[Ref](), [(value, {axis}) for value in values]
        while pending:
            value, loops = pending.pop()
            if loops.isdisjoint(self._varies[value]):
                fixed.append(value)
            elif value not in inside:
                inside.add(value)
                function, _, options = self._region.instructions[value.number]
                deeper = loops | {options["axis"]} if function is REDUCE else loops
                pending += ((operand, deeper) for operand in self._region.operands(value))
        return self._statements(fixed, names)

    def _statements(self, values: Iterable[Ref], names: _Names) -> Iterator[str]:
        """`names` has the values in scope, and gets these and their operands."""
        region = self._region
        reductions = {v for v in region.types if region.instructions[v.number].function is REDUCE}
        waiting = {value for value in self._held if self._printed[value]}
        for value in region.ancestors(values, known={*names, *reductions, *waiting}):
            if value in names:
                continue
            if value.kind == "in":
                given = region.inputs[value.number]
                number = self._argument(given if isinstance(given, Real) else Wide(given))
                names[value] = f"F({number})" if isinstance(given, Real) else number
            elif value in reductions:
                yield from self._reduction(value, names)
            elif value in waiting or isinstance(region.instructions[value.number].function, str):
                name = names[value] = f"v{len(names)}"
                yield f"const auto {name} = {self._leaf(value, names)};"
            else:
                yield from scalar_body.statements(region, [value], names, contracts=False)
                self._printed[value] += 1
                if value in self._held:
                    yield self._hold(value, names[value])

    def _hold(self, value: Ref, name: str | None = None) -> str:
        """Stores `name` as a held value, or reads that. Using the result's memory spares cache."""
        (access, _), slot = self.stores[0], self._held.index(value)
        is_read = any(
            each.kwargs["access"].storage is access.storage for each in self._instructions(LOAD)
        )
        if slot or is_read or access.storage.dtype != "f32" or access.stride(self._inner) != 1:
            return f"held(row, at, {slot})" + (f" = {name};" if name else "")
        return f"put{self._tensor(access)}, {name});" if name else f"get{self._tensor(access)})"

    def _leaf(self, value: Ref, names: _Names) -> str:
        function, operands, options = self._region.instructions[value.number]
        if value in self._held:
            return self._hold(value)
        if function is POSITION:
            return f"position<{self._axes.index(options['axis'])}>(at)"
        listed = [self._tensor(options["access"]), *(names[operand] for operand in operands)]
        return f"get{', '.join(listed)})"

    def _reduction(self, value: Ref, names: _Names) -> Iterator[str]:
        _, (term,), options = self._region.instructions[value.number]
        axis, scalar = options["axis"], scalar_body.scalar_type(self._region.dtype_of(value))
        yield from self._hoisted([term], axis, names)
        name, kind = f"v{len(names)}", f"{options['kind']}<{scalar}>"
        names[value], own = name, {**names, value: name}
        loop = f"reduce_steps<{kind}, {self._axes.index(axis)}>(a, at"
        loop = f"reduce_row<{kind}>(row" if axis == self._inner else loop
        yield f"const auto {name} = {loop}, {_AT}  // {self._region.origins[value]}"
        yield from (f"  {line}" for line in self._statements([term], own))
        yield f"  return {own[term]};"
        yield "});"

    def _view(self, access: "Access") -> View:
        shape = tuple(self._extents[axis] for axis in self._axes)
        return View(access.storage, shape, tuple(map(access.stride, self._axes)), access.offset)

    def _tensor(self, access: "Access") -> str:
        """The start of a call of `get` or `put`, which are compiled for the stride along a row."""
        stride = access.stride(self._inner)
        known = stride if stride in (0, 1) else "STRIDED"
        return f"<{known}>({self._argument(self._view(access))}, at"

    def _argument(self, operand: Any) -> str:
        kind = "tensor" if isinstance(operand, View) else "number"
        return f"a.{self._args.setdefault(operand, f'{kind}{len(self._args)}')}"
