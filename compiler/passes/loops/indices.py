"""Indices as SymPy expressions of a loop nest's axes, and what torch's views do to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from kernmill.compiler.graph import Ref, Region
from kernmill.templates.operands import Storage, View, dense_strides
from kernmill.templates.symbolic import Size, div, most, plain, symbol

aten = torch.ops.aten
Axis = Any  # A symbol.
Index = tuple[Size, ...]
VIEWS = {aten.squeeze.dim, aten.unsqueeze.default, aten.permute.default, aten.slice.Tensor}
VIEWS |= {aten.flatten.using_ints, aten.unflatten.int, aten.broadcast_to.default}


def variable(name: str) -> Axis:
    """Unlike a size, it changes within a launch."""
    return symbol(f"#{name}")


def variables(*expressions: Size) -> set[Axis]:
    found = (each for e in expressions for each in getattr(e, "free_symbols", ()))
    return {each for each in found if each.name.startswith("#")}


class Access(NamedTuple):
    """The part of an address that is linear in the axes."""

    storage: Storage
    offset: Size
    strides: tuple[tuple[Axis, Size], ...]

    def stride(self, axis: Axis) -> Size:
        return dict(self.strides).get(axis, 0)


class Split(Exception):
    """An axis, and the factor by which it must be split for an index to stay linear."""


class Domain:
    """The axes of a loop nest. With `splits`, it asks for more of those by raising `Split`."""

    def __init__(self, splits: Mapping[Axis, Size] | None = None) -> None:
        self.extents: dict[Axis, Size] = {}
        self._splits, self._splittable = splits, set[Axis]()

    def span(self, shape: Sequence[Size]) -> Index:
        """New axes that run over a shape."""
        return tuple(self._position(variable(str(n)), size) for n, size in enumerate(shape))

    def _position(self, axis: Axis, extent: Size) -> Size:
        if extent == 1:
            return 0
        if factor := (self._splits or {}).get(axis):
            high = self._position(symbol(f"{axis}h"), _exact_quotient(extent, factor))
            return high * factor + self._position(symbol(f"{axis}l"), factor)
        self.extents[axis] = extent
        self._splittable.add(axis)
        return axis

    def is_within(self, index: Size, size: Size) -> bool:
        """Whether it is known to be at least 0, and less than the size."""
        offset, strides, rest = self._parts(index)
        highest = offset + sum(stride * (self.extents[axis] - 1) for axis, stride in strides)
        room = sympy.expand(size - 1 - highest)
        return bool(rest == 0 and sympy.sympify(offset).is_nonnegative and room.is_nonnegative)

    def access(self, view: View, index: Index) -> tuple[Access, Size]:
        """Of an element, with the rest of its address."""
        offset, strides, rest = self._parts(view.offset + flat(index, view.strides))
        return Access(view.storage, offset, strides), rest

    def _parts(self, expression: Size) -> tuple[Size, tuple[tuple[Axis, Size], ...], Size]:
        offset, strides, rest = 0, dict.fromkeys(self.extents, 0), 0
        for term in sympy.Add.make_args(sympy.expand(expression)):
            factor, varying = term.as_independent(*variables(term), as_Add=False)
            if not variables(term):
                offset += term
            elif varying in strides:
                strides[varying] += factor
            else:
                rest += term
        return plain(offset), tuple((a, plain(s)) for a, s in strides.items() if s != 0), rest

    def source(self, region: Region, view: Ref, index: Index) -> tuple[Ref, Index]:
        """The element that one of `VIEWS` shows at an index."""
        instruction = region.instructions[view.number]
        x, old, new = instruction.args[0], region.shape_of(instruction.args[0]), list(index)
        args, _ = instruction.arguments(
            lambda ref: region.inputs[ref.number] if ref.kind == "in" else ref
        )
        call: Any = instruction.name, *args[1:]
        match call:
            case "squeeze", axis:
                new.insert(axis, 0)
            case "unsqueeze", axis:
                del new[axis]
            case "permute", order:
                new = [index[order.index(axis)] for axis in range(len(order))]
            case "slice", axis, start, _, step:
                new[axis] = start + index[axis] * step
            case "unflatten", axis, sizes:
                end = axis + len(sizes)
                new[axis:end] = [flat(index[axis:end], dense_strides(sizes))]
            case "flatten", first, last:
                new[first : first + 1] = self._unravel(index[first], old[first : last + 1])
            case _:
                new = list(broadcast(index, old))
        return x, tuple(new)

    def _unravel(self, position: Size, shape: Sequence[Size]) -> list[Size]:
        """Remainders are differences, so the divisions cancel in the address of a dense tensor."""
        quotients = [self._quotient(position, stride) for stride in dense_strides(shape)]
        triples = zip(quotients, [0, *quotients], shape, strict=False)
        return [plain(sympy.expand(own - before * size)) for own, before, size in triples]

    def _quotient(self, index: Size, divisor: Size) -> Size:
        if (whole := _exact_quotient(index, divisor)) is not None:
            return whole
        offset, strides, rest = self._parts(index)
        whole, left = 0, offset + rest
        for axis, stride in strides:
            if (steps := _exact_quotient(stride, divisor)) is not None:
                whole += steps * axis
                continue
            factor = _exact_quotient(divisor, stride)
            is_open = self._splits is not None and axis in self._splittable
            if is_open and factor and _exact_quotient(self.extents[axis], factor) not in (None, 1):
                raise Split(axis, factor)
            left += stride * axis
        if isinstance(left := plain(left), int) and isinstance(divisor, int):
            return whole + left // divisor
        # A kernel's division truncates, so it gets the whole index, which is not negative.
        return whole if self.is_within(left, divisor) else div(index, most(divisor, 1))


def flat(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


def broadcast(index: Index, shape: Sequence[Size]) -> Index:
    """Into an operand of this shape."""
    own = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else position for position, size in zip(own, shape, strict=True))


def _exact_quotient(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient = sympy.cancel(a / b) if getattr(b, "is_Add", False) else sympy.expand(a / b)
    is_whole = all(sympy.fraction(term)[1] == 1 for term in sympy.Add.make_args(quotient))
    return plain(quotient) if is_whole else None


def is_view(region: Region, value: Ref) -> bool:
    return value.kind == "value" and region.instructions[value.number].function in VIEWS


def as_view(region: Region, value: Ref) -> View | None:
    """If a value is only a strided view of one of the region's inputs."""
    base, shape, domain = value, region.shape_of(value), Domain()
    while is_view(region, base):
        base = region.operands(base)[0]
    if base.kind != "in" or not isinstance(given := region.inputs[base.number], View):
        return None
    index = axes = domain.span(shape)
    while value != base:
        value, index = domain.source(region, value, index)
    access, rest = domain.access(given, index)
    strides = [
        math.prod(shape[n + 1 :]) if axis == 0 else access.stride(axis)
        for n, axis in enumerate(axes)
    ]
    return None if rest else View(given.storage, shape, tuple(map(plain, strides)), access.offset)
