"""Moves the elementwise code that follows a `linear` into its kernel's epilogue.

It works on primitives, so the kernel rounds wherever torch would have.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernmill.compiler.backend import scalar_body
from kernmill.compiler.frontend.indexing import is_plain_copy
from kernmill.compiler.graph import Graph, Ref, Region
from kernmill.compiler.passes.fuse.pairs import Refusal
from kernmill.compiler.passes.place import covers
from kernmill.runtime.dtypes import FLOATS
from kernmill.templates.gemm import epilogue
from kernmill.templates.gemm.config import Hook, Operand
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real, Storage, View, dense_strides, temporary

Step = Call | Region
_MOST_PRIMITIVES = 256  # A GPU's epilogue repeats them for each of a thread's accumulators.
# Truncates and wraps, which leaves a whole number that every kernel's `store` narrows alike.
_TO_I8 = (
    "acc = acc < 0.0f ? aten_ceil(acc) : aten_floor(acc);",
    "acc -= 256.0f * aten_floor(acc * 0x1p-8f + 0.5f);",
)


class _Results(NamedTuple):
    """How a region reads a linear's result: whole, or as gates and their up projections."""

    views: tuple[View, ...]
    gate: str | None = None


def fused(graph: Graph, refusal: Refusal) -> list[Step]:
    steps, uses = list(graph.steps), graph.uses()
    for number in range(len(steps)):
        match steps[number : number + 3]:
            case [Call(op="linear" | "fused_linear") as call, Region() as region, *after]:
                if _read(call, region) and not call["hook"]:
                    steps[number : number + 3] = _fuse(call, region, after, uses, refusal)
            case [Call(op="matmul") as call, Region() as region, *_] if _read(call, region):
                (region.source or region).passes_over("matmul's epilogue", "adds only a bias")
    return steps


def _fuse(
    call: Call, region: Region, after: list[Step], uses: Counter[Storage], refusal: Refusal
) -> list[Step]:
    """The steps in the place of a call, its region, and the step after that, if there is one."""
    read, copy = _read(call, region), next(filter(is_plain_copy, after), None)
    out, steps = call["out"], [call, region, *after]
    is_needed = uses[out.storage] > 1 + len(read) and not _overwrites(copy, read[0])
    if out.storage.name or is_needed:
        reason: str | None = "would replace the linear's own result, which is needed again"
    elif not (results := _results(call, read)):
        reason = "sees whole rows or their two halves, and the result is sliced or reshaped"
    else:
        last, reason = _Search(
            region, results.views, is_gated=bool(results.gate or call["gate"])
        ).longest()
        if last:
            group, rest = _split(call, region, results, last)
            direct = copy and uses[group["out"].storage] == 1 and _stored_directly(group, copy)
            if refused := refusal(group, call):
                reason = refused
            elif rest.outputs:
                steps = [group, rest, *after]
            else:
                steps = [direct] if direct else [group, *after]
    if reason:
        (region.source or region).passes_over("linear's epilogue", reason)
    return steps


def _read(call: Call, region: Region) -> list[View]:
    return [view for view in region.views() if view.storage is call["out"].storage]


def _results(call: Call, read: list[View]) -> _Results | None:
    out, shape = call["out"], read[0].shape
    if not covers(out) or not shape:
        return None
    if len(read) == 1:
        return _Results((*read,)) if covers(read[0]) and shape[-1] == out.shape[-1] else None
    if call["gate"] or 2 * shape[-1] != out.shape[-1] or read[0].rows != out.rows:
        return None
    *outer, _ = dense_strides((*shape[:-1], out.shape[-1]))
    for gate, step, apart in (("first", 1, shape[-1]), ("even", 2, 1)):
        pair = [View(out.storage, shape, (*outer, step), offset) for offset in (0, apart)]
        given = sorted(read, key=lambda view: view.offset != 0)
        if [view.broadcast_to(view.shape) for view in given] == [
            v.broadcast_to(shape) for v in pair
        ]:
            return _Results((*given,), gate)
    return None


def _overwrites(copy: Call | None, result: View) -> bool:
    """As for `result.relu_()`, which is a region and a copy."""
    return bool(
        copy
        and copy["destination"] == result
        and covers(result)
        and copy["source"].storage != result.storage
    )


def _stored_directly(call: Call, copy: Call) -> Call | None:
    """The call writing where a copy would take its result, as for `residual += linear(x)`."""
    to = copy["destination"]
    own = {o.name for o in call["hook"].by("element") if o.view == epilogue.by_rows(to)}
    others = replace(call, args={name: v for name, v in call.args.items() if name not in own})
    is_read = any(view.storage is to.storage for view in others.views())
    if is_read or copy["source"] != call["out"] or to.strides[-1] != 1:
        return None
    return replace(call, args={**call.args, "out": to})


class _Search:
    """Among a region's values, for those that can be computed from one accumulator, or a pair."""

    def __init__(self, region: Region, results: tuple[View, ...], is_gated: bool) -> None:
        self._region, self._result = region, results[0]
        self._dtypes = [results[0].dtype] if is_gated else [*FLOATS, "i8"]
        self._starts = {Ref("in", region.inputs.index(result)) for result in results}
        self._live = region.ancestors(output.value for output in region.outputs)
        self._derived = set(self._starts)
        self._obstacles: dict[Ref, str | None] = {}
        for value in self._live:
            operands = region.operands(value)
            if not self._derived.isdisjoint(operands):
                self._derived.add(value)
            self._obstacles[value] = self._obstacle(value, operands)

    def longest(self) -> tuple[Ref | None, str | None]:
        """The last value that one result can stand for, and why there are no more."""
        region = self._region
        derived = [value for value in self._live if value in self._derived and value.kind != "in"]
        usable = [value for value in derived if not self._obstacles[_as_float(region, value)]]
        last = next(filter(self._suffices, reversed(usable[:_MOST_PRIMITIVES])), None)
        taken = region.ancestors([last] if last else [])
        if (first_left := next((value for value in derived if value not in taken), None)) is None:
            return last, None
        why = next(filter(None, map(self._obstacles.get, derived)), None)
        return last, why or f"has one result, so not {self._name(first_left)}"

    def _suffices(self, last: Ref) -> bool:
        """Whether it can be stored, and the rest of the region needs nothing else of the linear.

        Only a result of the region may have another dtype than the linear's.
        """
        region, outputs = self._region, [output.value for output in self._region.outputs]
        dtypes = self._dtypes if last in outputs else [self._result.dtype]
        if region.dtype_of(last) not in dtypes or region.shape_of(last) != self._result.shape:
            return False
        return self._starts.isdisjoint(region.ancestors(outputs, known=[last]))

    def _obstacle(self, value: Ref, operands: list[Ref]) -> str | None:
        if value.kind == "in":
            operand = self._region.inputs[value.number]
            fits = value in self._starts or _operand("", operand, self._result)
            return None if fits else "takes only floats that are contiguous or constant along a row"
        if why := scalar_body.obstacle(self._region, value):
            return f"cannot take {self._name(value)}, which {why}"
        return next(filter(None, map(self._obstacles.get, operands)), None)

    def _name(self, value: Ref) -> str:
        return self._region.origins[value]


def _as_float(region: Region, value: Ref) -> Ref:
    """What an i8 was converted from, by way of an i32. Any other value is itself."""
    source = value
    for dtype in ("i8", "i32"):
        is_converted = (
            source.kind == "value"
            and region.instructions[source.number].function is torch.ops.aten.to.dtype
        )
        if not is_converted or region.dtype_of(source) != dtype:
            return value
        (source,) = region.operands(source)
    return source if region.dtype_of(source) == "f32" else value


def _operand(name: str, given: Any, result: View) -> Operand | None:
    if isinstance(given, Real):
        return Operand(name, "row", given)
    if not isinstance(given, View) or given.dtype not in FLOATS:
        return None
    pairs = zip(reversed(given.shape), reversed(result.shape), strict=False)
    if len(given.shape) > len(result.shape) or any(own not in (1, due) for own, due in pairs):
        return None
    return epilogue.operand(name, given.broadcast_to(result.shape))


def _split(call: Call, region: Region, results: _Results, last: Ref) -> tuple[Call, Region]:
    """The call with `last` as its result, and what is left of the region."""
    stored = next((o for o in region.outputs if o.value == last), None)
    shape, dtype = region.shape_of(last), region.dtype_of(last)
    whole = View.whole(stored.storage) if stored else temporary(dtype, *shape)
    hook = _hook(region, results.views, last)
    origins = {region.origins[v]: None for v in region.ancestors([last]) if v.kind != "in"}
    out = View.whole(Storage(dtype, (*call["out"].shape[:-1], shape[-1])))
    args = {
        **call.args,
        **hook.args,
        "hook": hook,
        "gate": results.gate or call["gate"],
        "after": (*(call["after"] or ()), f"torch({', '.join(origins)})"),
        "out": replace(out, storage=whole.storage),
    }
    rest = region.part([o for o in region.outputs if o is not stored], {last: whole})
    return Call("fused_linear", args, call.writes), rest


def _hook(region: Region, results: tuple[View, ...], last: Ref) -> Hook:
    end = _as_float(region, last)
    operands = dict(_operands(region, results, end))
    names = {ref: f"F({operand.by}.{operand.name})" for ref, operand in operands.items()}
    starts = (Ref("in", region.inputs.index(result)) for result in results)
    names.update(zip(starts, ("result", "up"), strict=False))
    values = [value for value in region.ancestors([end]) if value.kind != "in"]
    body = scalar_body.result_as(results[0].dtype), *scalar_body.statements(region, values, names)
    body += f"acc = {names[end]};", *_TO_I8 * (end != last)
    return Hook(body, tuple(operands.values()), generated=True)


def _operands(
    region: Region, results: tuple[View, ...], last: Ref
) -> Iterator[tuple[Ref, Operand]]:
    inputs = [ref for ref in region.ancestors([last]) if ref.kind == "in"]
    others = [ref for ref in inputs if region.inputs[ref.number] not in results]
    for number, ref in enumerate(others):
        if operand := _operand(f"operand{number}", region.inputs[ref.number], results[0]):
            yield ref, operand
