"""Moves the elementwise code that follows a `linear` into its kernel's epilogue.

It works on primitives, so the kernel rounds wherever torch would have.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from kernmill.compiler.backend import scalar_body
from kernmill.compiler.graph import Graph, Ref, Region
from kernmill.compiler.passes.place import covers, without_dead_values
from kernmill.runtime.dtypes import FLOATS
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.config import Hook, Operand
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real, Storage, View, temporary

Step = Call | Region
_Serves = Callable[[Call, Call], bool]
_MOST_PRIMITIVES = 256  # A GPU's epilogue repeats them for each of a thread's accumulators.


class Fusion(NamedTuple):
    """What became of a `linear` whose result a region reads."""

    call: Call
    source: Region  # Before it was decomposed.
    fused: tuple[str, ...]  # The names of the torch ops that moved.
    reason: str | None  # Why the next one did not.


def fuse(graph: Graph, serves: _Serves) -> tuple[Graph, list[Fusion]]:
    """`serves` says whether the kernel that a call would get also takes its fused form."""
    steps, fusions = without_dead_values(graph), []
    uses = Counter(view.storage for step in steps for view in step.views())
    uses.update(view.storage for view in graph.returned)
    for number in range(len(steps)):
        match steps[number : number + 3]:
            case [Call(op="linear") as call, Region() as region, *after] if _read(call, region):
                steps[number : number + 3], fusion = _fuse(call, region, after, uses, serves)
                fusions.append(fusion)
    return replace(graph, steps=steps), fusions


def _fuse(
    call: Call, region: Region, after: list[Step], uses: Counter[Storage], serves: _Serves
) -> tuple[list[Step], Fusion]:
    """The steps in the place of a call, its region, and the step after that, if there is one."""
    (result, *others), source = _read(call, region), region.source or region
    copy = next((step for step in after if isinstance(step, Call) and _is_copy(step)), None)
    is_needed = bool(others) or (uses[result.storage] > 2 and not _overwrites(copy, result))
    values, reason = _plan(call["out"], result, region, is_needed)
    apart = [call, region, *after]
    if not values:
        return apart, Fusion(call, source, (), reason)
    fused, rest = _split(call, region, result, values)
    if not serves(call, fused):
        return apart, Fusion(call, source, (), "is not open to the linear's kernel")
    fusion = Fusion(call, source, tuple({region.origins[v]: None for v in values}), reason)
    if rest.outputs:
        return [fused, rest, *after], fusion
    direct = copy and uses[fused["out"].storage] == 1 and _stored_directly(fused, copy)
    return [direct] if direct else [fused, *after], fusion


def _read(call: Call, region: Region) -> list[View]:
    return [view for view in region.views() if view.storage is call["out"].storage]


def _is_copy(call: Call) -> bool:
    """A plain one, which neither gathers nor scatters."""
    return call.op == "copy" and len(call.args) == 2


def _overwrites(copy: Call | None, result: View) -> bool:
    """As for `result.relu_()`, which is a region and a copy."""
    return bool(copy and copy["destination"] == result and copy["source"].storage != result.storage)


def _stored_directly(call: Call, copy: Call) -> Call | None:
    """The call writing where a copy would take its result, as for `residual += linear(x)`."""
    to = copy["destination"]
    own = {o.name for o in call["hook"].by("element") if o.view == epilogue.by_rows(to)}
    others = replace(call, args={name: v for name, v in call.args.items() if name not in own})
    is_read = any(view.storage is to.storage for view in others.views())
    if is_read or copy["source"] != call["out"] or to.strides[-1] != 1:
        return None
    return replace(call, args={**call.args, "out": to})


def _plan(out: View, result: View, region: Region, is_needed: bool) -> tuple[list[Ref], str | None]:
    if out.storage.name or is_needed:
        return [], "would replace the linear's own result, which is needed again"
    if not (covers(out) and covers(result) and result.shape[-1:] == out.shape[-1:]):
        return [], "sees whole rows, and the linear's result is sliced or reshaped"
    return _Search(region, result).longest()


class _Search:
    """Among a region's values, for those that can be computed from one accumulator."""

    def __init__(self, region: Region, result: View) -> None:
        self._region, self._result = region, result
        self._start = Ref("in", region.inputs.index(result))
        self._live = region.ancestors(output.value for output in region.outputs)
        self._derived = {self._start}
        self._obstacles: dict[Ref, str | None] = {}
        for value in self._live:
            operands = region.operands(value)
            if not self._derived.isdisjoint(operands):
                self._derived.add(value)
            self._obstacles[value] = self._obstacle(value, operands)

    def longest(self) -> tuple[list[Ref], str | None]:
        """The most values that one result can stand for, and why there are no more."""
        region, result = self._region, self._result
        derived = [value for value in self._live if value in self._derived and value.kind != "in"]
        usable = [value for value in derived if not self._obstacles[value]]
        values: list[Ref] = []
        for last in reversed(usable[:_MOST_PRIMITIVES]):
            if region.types[last] == result.type and self._suffices(last):
                values = [value for value in region.ancestors([last]) if value.kind != "in"]
                break
        if (first_left := next((value for value in derived if value not in values), None)) is None:
            return values, None
        why = next(filter(None, map(self._obstacles.get, derived)), None)
        return values, why or f"has one result in {result.dtype}, so not {self._name(first_left)}"

    def _suffices(self, last: Ref) -> bool:
        """Whether the rest of the region needs nothing else of the accumulator."""
        outputs = (output.value for output in self._region.outputs)
        return self._start not in self._region.ancestors(outputs, known=[last])

    def _obstacle(self, value: Ref, operands: list[Ref]) -> str | None:
        if value.kind == "in":
            operand = self._region.inputs[value.number]
            fits = value == self._start or _operand("", operand, self._result)
            return None if fits else "takes only floats that are contiguous or constant along a row"
        if why := scalar_body.obstacle(self._region, value):
            return f"cannot take {self._name(value)}, which {why}"
        return next(filter(None, map(self._obstacles.get, operands)), None)

    def _name(self, value: Ref) -> str:
        return self._region.origins[value]


def _operand(name: str, given: Any, result: View) -> Operand | None:
    if isinstance(given, Real):
        return Operand(name, "row", given)
    if not isinstance(given, View) or given.dtype not in FLOATS:
        return None
    pairs = zip(reversed(given.shape), reversed(result.shape), strict=False)
    if len(given.shape) > len(result.shape) or any(own not in (1, due) for own, due in pairs):
        return None
    return epilogue.operand(name, given.broadcast_to(result.shape))


def _split(call: Call, region: Region, result: View, values: list[Ref]) -> tuple[Call, Region]:
    """The call with `values` in its epilogue, and what is left of the region."""
    stored = next((o for o in region.outputs if o.value == values[-1]), None)
    whole = View.whole(stored.storage) if stored else temporary(result.dtype, *result.shape)
    operands = dict(_operands(region, result, values[-1]))
    names = {ref: f"F({operand.by}.{operand.name})" for ref, operand in operands.items()}
    rounded = "acc" if result.dtype == "f32" else f"aten_to_{result.dtype}(acc)"
    names[Ref("in", region.inputs.index(result))] = "result"
    body = f"const F result = {rounded};", *scalar_body.statements(region, values, names)
    body += (f"acc = {names[values[-1]]};",)
    hook = Hook(body, tuple(operands.values()), generated=True)
    out = replace(call["out"], storage=whole.storage)
    fused = Call("fused_linear", {**call.args, **hook.args, "hook": hook, "out": out}, call.writes)
    return fused, region.part([o for o in region.outputs if o is not stored], {values[-1]: whole})


def _operands(region: Region, result: View, last: Ref) -> Iterator[tuple[Ref, Operand]]:
    inputs = [ref for ref in region.ancestors([last]) if ref.kind == "in"]
    others = [ref for ref in inputs if region.inputs[ref.number] != result]
    for number, ref in enumerate(others):
        if operand := _operand(f"operand{number}", region.inputs[ref.number], result):
            yield ref, operand
