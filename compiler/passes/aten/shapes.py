"""Views, copies, joins, and new tensors."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from kernmill.compiler.passes.aten.conversions import as_tensor, constant, convert
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import Refused, aten, is_empty, rule

_MOST_PARTS = 4  # A loop computes each part of a `cat` for every element.


def _moved(op: Any, x: Tensor, *args: Any, shape: Sequence[Any]) -> Tensor:
    return current().emit(op, x, *args, like=(shape, x.dtype))


def _same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def _shared_axes(a: Sequence[Any], b: Sequence[Any]) -> int:
    """How many leading axes are equal."""
    return sum(1 for _ in takewhile(bool, map(_same, a, b)))


@rule("clone", "alias", "detach", "lift_fresh_copy")
def _identity(out: Tensor, x: Tensor, **_: Any) -> Tensor:
    return x


@rule("_to_copy")
def _to_copy(out: Tensor, x: Tensor, **_: Any) -> Tensor:
    return convert(x, out.dtype)


@rule("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    """The axes that differ are joined and then split: torch-mlir's view mixes dynamic ones up."""
    for axis in reversed(range(x.dim())):
        if _same(x.shape[axis], 1):
            x = _moved(aten.squeeze.dim, x, axis, shape=x.shape[:axis] + x.shape[axis + 1 :])
    shape = [size for size in out.shape if not _same(size, 1)]
    first = _shared_axes(x.shape, shape)
    kept = _shared_axes(x.shape[first:][::-1], shape[first:][::-1])
    old, new = x.shape[first : x.dim() - kept], shape[first : len(shape) - kept]
    if len(old) > 1:
        joined = [*shape[:first], math.prod(old), *shape[len(shape) - kept :]]
        x = _moved(aten.flatten.using_ints, x, first, first + len(old) - 1, shape=joined)
    if len(new) > 1:
        x = _moved(aten.unflatten.int, x, first, new, shape=shape)
    for axis, size in enumerate(out.shape):
        if _same(size, 1):
            x = _moved(aten.unsqueeze.default, x, axis, shape=[*x.shape[:axis], 1, *x.shape[axis:]])
    return x


@rule("as_strided")
def _as_strided(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    """Decompositions use it as a reshape. One in the trace itself is a view of memory."""
    is_whole = _same(x.numel(), out.numel()) and _same(x.storage_offset(), out.storage_offset())
    if not (is_whole and x.is_contiguous() and out.is_contiguous()):
        raise Refused("it addresses memory by strides")
    return _reshape(out, x)


@rule("permute")
def _permute(out: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [axis % x.dim() for axis in axes]
    return x if order == sorted(order) else _moved(aten.permute.default, x, order, shape=out.shape)


@rule("transpose", "t")
def _transpose(out: Tensor, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rule("expand")
def _expand(out: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    if x.dim() == out.dim() == _shared_axes(x.shape, out.shape):
        return x
    return _moved(aten.broadcast_to.default, x, out.shape, shape=out.shape)


@rule("slice")
def _slice(
    out: Tensor, x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    axis, size, count = axis % x.dim(), x.shape[axis], out.shape[axis]
    if _same(size, count):
        return x
    start = 0 if start is None else torch.sym_max(start + size, 0) if start < 0 else start
    stop = start + (count - 1) * step + 1
    return _moved(aten.slice.Tensor, x, axis, start, stop, step, shape=out.shape)


@rule("select")
def _select(out: Tensor, x: Tensor, axis: int, index: Any) -> Tensor:
    start = index + x.shape[axis] if index < 0 else index
    return aten.slice(x, axis, start, start + 1).reshape(out.shape)


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(out: list[Tensor], x: Tensor, sizes: Any, axis: int = 0) -> list[Tensor]:
    start, parts = 0, []
    for part in out:
        parts.append(part if is_empty(part) else _slice(part, x, axis, start))
        start += part.shape[axis]
    return parts


@rule("unbind")
def _unbind(out: list[Tensor], x: Tensor, axis: int = 0) -> list[Tensor]:
    return [x.select(axis, index) for index in range(len(out))]


@rule("cat")
def _cat(out: Tensor, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = [part.to(out.dtype) for part in parts if not is_empty(part)]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS and current().prints:
        runs = (parts[start : start + _MOST_PARTS] for start in range(0, len(parts), _MOST_PARTS))
        return torch.cat([torch.cat(run, axis) for run in runs], axis)
    return current().emit(aten.cat.default, parts, axis % out.dim(), like=(out.shape, out.dtype))


@rule("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    fill = constant(value, x.dtype)
    if is_empty(x):
        return fill.expand(out.shape)
    for axis in range(-1, -1 - len(widths) // 2, -1):
        before, after = widths[-2 * axis - 2], widths[-2 * axis - 1]
        start, stop = (-width if width < 0 else 0 for width in (before, after))
        front, back = (
            fill.expand(*x.shape[:axis], width, *x.shape[axis:][1:])
            for width in (before + start, after + stop)
        )
        x = torch.cat([front, x, back], axis).narrow(axis, start, out.shape[axis])
    return x


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector, ready to broadcast along one of a tensor's axes."""
    return values.reshape(values.shape[0], *[1] * (like.dim() - 1 - axis % like.dim()))


@rule("repeat")
def _repeat(out: Tensor, x: Tensor, counts: Sequence[Any]) -> Tensor:
    x = x.reshape(*[1] * (out.dim() - x.dim()), *x.shape) if x.dim() < out.dim() else x
    for axis, count in enumerate(counts):
        before, after = x.shape[:axis], x.shape[axis:]
        copies = x.unsqueeze(axis).expand(*before, count, *after)
        x = copies.reshape(*before, count * after[0], *after[1:])
    return x


@rule("copy", "fill", "full", "full_like", "new_full", "scalar_tensor")
def _filled(out: Tensor, *args: Any, **_: Any) -> Tensor:
    """The value is the last argument, but for `copy`'s flag."""
    value = args[1] if len(args) > 1 and isinstance(args[1], Tensor) else args[-1]
    return as_tensor(value, out.dtype).expand(out.shape)


@rule("zero", "zeros", "zeros_like", "new_zeros", "_efficientzerotensor")
@rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def _zeros(out: Tensor, *_: Any, **__: Any) -> Tensor:
    return _filled(out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(out: Tensor, *_: Any, **__: Any) -> Tensor:
    return _filled(out, 1)


@rule("lift_fresh")
def _literal(out: Tensor, values: Tensor) -> Tensor:
    """A small table in one of torch's decompositions."""
    with _disable_current_modes():
        numbers = getattr(values, "constant", values).flatten().tolist()
    return torch.stack([constant(number, out.dtype) for number in numbers]).reshape(out.shape)


@rule("arange")
def _arange(out: Tensor, *bounds: Any, **_: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    index = current().emit(aten.arange.default, out.shape[0], like=(out.shape, torch.int64))
    if _same(start, 0) and _same(step, 1):
        return index
    kind = current().wide if out.is_floating_point() else torch.int64
    return index.to(kind) * constant(step, kind) + constant(start, kind)


@rule("linspace")
def _linspace(out: Tensor, start: Any, end: Any, count: Any, **_: Any) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    kind = current().wide
    start, end = (as_tensor(as_tensor(bound, out.dtype), kind) for bound in (start, end))
    if _same(count, 1):
        return start.reshape(1)
    index, step = torch.arange(count), (end - start) / (count - 1)
    from_start = (index < count // 2) | (index == 0)
    forward = (start + step * index.to(kind)).where(index != 0, start)
    return forward.where(from_start, end - step * (count - 1 - index).to(kind))


@rule("logspace")
def _logspace(out: Tensor, start: Any, end: Any, count: Any, base: float = 10, **_: Any) -> Tensor:
    if not out.is_floating_point():
        raise Refused("a power is not exact enough to be cut to an integer")
    if _same(count, 1):
        return base ** aten.linspace(start, end, 1, dtype=current().wide)
    # Otherwise torch rounds the bounds, and takes start + 0 * step for the first exponent.
    start, end = (as_tensor(bound, out.dtype) for bound in (start, end))
    exponents = aten.linspace(start, end, count, dtype=current().wide)
    is_number = (torch.arange(count) != 0) | (end - start).isfinite()
    return base ** exponents.where(is_number, torch.nan)
