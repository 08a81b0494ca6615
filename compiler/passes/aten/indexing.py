"""Gathers and scatters. An index from data is checked, and then clamped, since the code runs on."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.frontend.indexing import broadcast
from kernmill.compiler.passes.aten.conversions import as_tensor, computed_in, widened
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.shapes import along
from kernmill.compiler.passes.aten.table import Refused, aten, is_empty, rule
from kernmill.templates.indexing import BAD_INDEX

_REDUCTIONS = {"add": "sum", "multiply": "prod"}  # `scatter` has other names for these.


def _checked(index: Tensor, size: Any, wraps: bool = False) -> Tensor:
    index = index.long()
    index = torch.where(index < 0, index + size, index) if wraps else index
    current().expect((index >= 0) & (index < size), BAD_INDEX)
    return _clamped(index, size)


def _clamped(index: Tensor, size: Any) -> Tensor:
    return index.long().clamp(max=size - 1).clamp(min=0)


def _coordinates(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], range]:
    """For each of x's axes, where the elements of `x[indices]` lie. Also the indices' own axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    rank = max(index.dim() for index in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    free = [axis for axis in range(x.dim()) if axis not in given]
    trailing = len(free) - first
    found = {axis: index.reshape((*index.shape, *[1] * trailing)) for axis, index in given.items()}
    for number, axis in enumerate(free):
        after = len(free) - 1 - number + rank * (number < first)
        found[axis] = torch.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * after)
    return [found[axis] for axis in range(x.dim())], range(first, first + rank)


def _gathered(out: Tensor, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    if is_empty(x):  # Every index is out of range, and has been reported.
        return x.new_zeros(out.shape)
    # Of torch-mlir's gathers, only this one takes indices of any dynamic shape.
    table, positions = x.reshape(x.numel(), 1), _flat(x, coordinates).expand(out.shape)
    like = (*out.shape, 1), x.dtype
    return current().emit(aten.embedding.default, table, positions, like=like).squeeze(-1)


def _flat(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    position = coordinates[0]
    for coordinate, size in zip(coordinates[1:], x.shape[1:], strict=True):
        position = position * size + coordinate
    return position


def _valid(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise Refused("the size of what a mask selects depends on data")
    pairs = zip(indices, x.shape, strict=False)
    return [None if index is None else _checked(index, size, True) for index, size in pairs]


@rule("index")
def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _gathered(out, x, _coordinates(x, _valid(x, indices))[0])


@rule("_unsafe_index")
def _clamped_index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """For indices that decompositions compute."""
    pairs = zip(indices, x.shape, strict=False)
    clamped = [None if index is None else _clamped(index, size) for index, size in pairs]
    return _gathered(out, x, _coordinates(x, clamped)[0])


def pick(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """x, with one axis replaced by those of an index that is known to be in range."""
    return aten._unsafe_index(x, [None] * (axis % x.dim()) + [index])


@rule("index_select")
def _index_select(out: Tensor, x: Tensor, axis: int, index: Tensor) -> Tensor:
    x = torch.atleast_1d(x)
    return pick(x, axis, _checked(index, x.shape[axis])).reshape(out.shape)


rule("embedding")(lambda out, table, index, *_: pick(table, 0, _checked(index, table.shape[0])))
rule("take")(lambda out, x, index: aten.index(x.reshape(x.numel()), [index]))


def _along_axis(axis: int, index: Tensor) -> list[Tensor]:
    """The coordinates that `gather` reads and `scatter` writes."""
    return [
        index if other == axis % index.dim() else along(torch.arange(size), other, index)
        for other, size in enumerate(index.shape)
    ]


def pick_each(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather`, for an index that is known to be in range."""
    return _gathered(index, x, _along_axis(axis, index))


@rule("gather")
def _gather(out: Tensor, x: Tensor, axis: int, index: Tensor, **_: Any) -> Tensor:
    x, index = torch.atleast_1d(x, index)
    return pick_each(x, axis, _checked(index, x.shape[axis])).reshape(out.shape)


@rule("flip")
def _flip(out: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.dim() else ():
        x = pick(x, axis, x.shape[axis] - 1 - torch.arange(x.shape[axis]))
    return x


@rule("diagonal")
def _diagonal(out: Tensor, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    steps = torch.arange(out.shape[-1])
    indices = [None] * (x.dim() - 2) + [steps + max(-offset, 0), steps + max(offset, 0)]
    return aten._unsafe_index(x.movedim((first, second), (-2, -1)), indices)


@rule("unfold")
def _unfold(out: Tensor, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.reshape(1)
    axis %= x.dim()
    index = torch.arange(out.shape[axis])[:, None] * step + torch.arange(size)
    return pick(x, axis, index).movedim(axis + 1, -1)


def _scattered(
    x: Tensor, coordinates: Sequence[Tensor], values: Tensor, colliding: Sequence[int], reduce: str
) -> Tensor:
    """Values that differ only along the `colliding` axes may meet, and are combined in order."""
    if is_empty(values) or is_empty(x):
        return x
    colliding = [] if reduce == "store" else list(colliding)
    steps = math.prod(values.shape[axis] for axis in colliding)
    lanes = math.prod(n for axis, n in enumerate(values.shape) if axis not in colliding)

    def arranged(tensor: Tensor) -> Tensor:
        front = tensor.expand(values.shape).movedim(colliding, list(range(len(colliding))))
        return front.reshape(steps, lanes)

    operands = {"positions": arranged(_flat(x, coordinates)), "values": arranged(widened(values))}
    table = widened(x).reshape(x.numel())
    (table,) = current().launch("scatter", {"table": table}, reduce=reduce, **operands)
    return table.reshape(x.shape)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    out: Tensor, x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False, *_: Any
) -> Tensor:
    *whole, last = indices
    if last is not None and last.dtype == torch.bool and all(index is None for index in whole):
        rest = x.dim() - len(whole) - last.dim()
        if all(size == 1 for size in values.shape[: max(values.dim() - rest, 0)]):
            mask = last.reshape((*last.shape, *[1] * rest))
            row = values.reshape(values.shape[max(values.dim() - rest, 0) :])
            return torch.where(mask, x + row if adds else row, x)
    coordinates, own_axes = _coordinates(x, _valid(x, indices))
    shape = broadcast([coordinate.shape for coordinate in coordinates])
    values = values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    return _scattered(x, coordinates, values, own_axes, "sum" if adds else "store")


@rule("put")
def _put(out: Tensor, x: Tensor, index: Tensor, values: Tensor, adds: bool = False) -> Tensor:
    flat, index, values = (tensor.reshape(tensor.numel()) for tensor in (x, index, values))
    return flat.index_put([index], values, adds).reshape(out.shape)


@rule("scatter_reduce")
def _scatter_reduce(
    out: Tensor,
    x: Tensor,
    axis: int,
    index: Tensor,
    values: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    if is_empty(index):
        return x
    x, index, values = torch.atleast_1d(widened(x), index, values)
    values = values[tuple(slice(size) for size in index.shape)]
    coordinates = _along_axis(axis, _checked(index, x.shape[axis]))

    def scatter(start: Tensor, values: Tensor, reduce: str) -> Tensor:
        return _scattered(start, coordinates, values, [axis % x.dim()], reduce)

    if not include_self:
        x = scatter(
            x, torch.full_like(values, identity_of(reduce, x.dtype), dtype=x.dtype), "store"
        )
    result = scatter(x, values, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        start = torch.full_like(x, include_self, dtype=torch.int64)
        counts = scatter(start, torch.ones_like(index, dtype=torch.int64), "sum").clamp(min=1)
        result = result / counts if x.is_floating_point() else result // counts
    return result.reshape(out.shape)


def identity_of(reduce: str, dtype: torch.dtype) -> Any:
    largest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    return {"prod": 1, "amin": largest, "amax": -largest - 1}.get(reduce, 0)


@rule("scatter")
def _scatter(
    out: Tensor, x: Tensor, axis: int, index: Tensor, values: Any, reduce: str | None = None
) -> Tensor:
    if not isinstance(values, Tensor):
        values = as_tensor(values, x.dtype).expand(index.shape)
    return _scatter_reduce(out, x, axis, index, values, _REDUCTIONS[reduce] if reduce else "store")


rule("scatter_add")(partial(_scatter_reduce, reduce="sum"))


@rule("index_reduce")
def _index_reduce(
    out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor, reduce: str, **options: Any
) -> Tensor:
    if values.dim() < max(x.dim(), 1):
        values = values.unsqueeze(axis)
    index = along(index.reshape(index.numel()), axis, values).expand(values.shape)
    return _scatter_reduce(out, x, axis, index, values, reduce, **options)


rule("index_copy")(partial(_index_reduce, reduce="store"))


@rule("index_add")
def _index_add(
    out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor, alpha: Any = 1
) -> Tensor:
    kind = computed_in(x.dtype)
    return _index_reduce(out, x, axis, index, values.to(kind) * as_tensor(alpha, kind), "sum")


@rule("index_fill")
def _index_fill(out: Tensor, x: Tensor, axis: int, index: Tensor, value: Any) -> Tensor:
    x = torch.atleast_1d(x)
    indices = [None] * (axis % x.dim()) + [index]
    return aten.index_put(x, indices, as_tensor(value, x.dtype)).reshape(out.shape)


@rule("masked_scatter")
def _masked_scatter(out: Tensor, x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    mask = mask.expand(out.shape).reshape(out.numel())
    taken = mask.cumsum(0)
    message = "masked_scatter: source: expected an element for each true one of mask, got fewer"
    current().expect(taken <= values.numel(), message)
    found = pick(values.reshape(values.numel()), 0, taken - 1)
    return found.reshape(out.shape).where(mask.reshape(out.shape), x)


def _written_view(view: Any, out: Tensor, x: Tensor, values: Tensor, *args: Any) -> Tensor:
    view(copy := x.clone(), *args).copy_(values)
    return copy


for _view in ("slice", "select", "diagonal"):
    rule(f"{_view}_scatter")(partial(_written_view, getattr(aten, _view)))
