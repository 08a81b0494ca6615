"""Convolution and pooling. Each gathers its windows, and then multiplies or reduces them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import and_, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernmill.compiler.passes.aten.conversions import wide, widened
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import aten, rule

Sizes = Sequence[int]
_POOLING = "microkernels", "do not pool, so each element of a window is gathered by itself"


class _Windows(NamedTuple):
    """Over a tensor's last axes. Each tensor here broadcasts to [*outputs, *taps]."""

    positions: list[Tensor]
    inside: Tensor

    @classmethod
    def of(cls, axes: Sequence[tuple[Tensor, Tensor]]) -> "_Windows":
        """From each axis's [outputs, taps] positions, and which of those count."""

        def spread(axis: int, table: Tensor) -> Tensor:
            shape = [1] * 2 * len(axes)
            shape[axis], shape[len(axes) + axis] = table.shape
            return table.reshape(shape)

        positions = [spread(axis, table) for axis, (table, _) in enumerate(axes)]
        return cls(positions, reduce(and_, (spread(n, mask) for n, (_, mask) in enumerate(axes))))

    @property
    def taps(self) -> list[int]:
        return list(range(-len(self.positions), 0))

    def gather(self, x: Tensor, fill: Any) -> Tensor:
        indices = [None] * (x.dim() - len(self.positions)) + self.positions
        return aten._unsafe_index(x, indices).where(self.inside, fill)


def _per_axis(rank: int, *options: Sizes | int) -> list[tuple[int, ...]]:
    """One number stands for all axes."""
    lists = ([option] if isinstance(option, int) else list(option) for option in options)
    return list(zip(*(each * (rank // len(each)) for each in lists), strict=True))


def _sliding(out: Tensor, x: Tensor, rank: int, *options: Sizes | int) -> _Windows:
    """`options` are the kernel's size, stride, padding and dilation."""
    axes = []
    for axis, (taps, stride, padding, dilation) in enumerate(_per_axis(rank, *options), -rank):
        starts = torch.arange(out.shape[axis]) * stride - padding
        table = starts[:, None] + torch.arange(taps) * dilation
        axes.append((table, (table >= 0) & (table < x.shape[axis])))
    return _Windows.of(axes)


def _transposed(out: Tensor, x: Tensor, rank: int, *options: Sizes) -> _Windows:
    """The inputs whose sliding windows cover each output."""
    axes = []
    for axis, (taps, stride, padding, dilation) in enumerate(_per_axis(rank, *options), -rank):
        start = torch.arange(out.shape[axis])[:, None] + padding - torch.arange(taps) * dilation
        table = start // stride
        axes.append((table, (start % stride == 0) & (table >= 0) & (table < x.shape[axis])))
    return _Windows.of(axes)


def _adaptive(out: Tensor, x: Tensor, rank: int) -> _Windows:
    axes = []
    for count, size in zip(out.shape[-rank:], x.shape[-rank:], strict=True):
        index = torch.arange(count)[:, None]
        table = index * size // count + torch.arange((size + count - 1) // count + 1)
        axes.append((table, table * count < (index + 1) * size))
    return _Windows.of(axes)


@rule("convolution")
def _convolution(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    current().note_slow("microkernels", "take a convolution only once its windows are copied out")
    (batch, channels, *pixels), kernel = out.shape, weight.shape[2:]
    rank, depth = len(kernel), x.shape[1] // groups * math.prod(kernel)
    locate = _transposed if transposed else _sliding
    windows = locate(out, x, rank, kernel, stride, padding, dilation)
    patches = windows.gather(widened(x), 0).unflatten(1, (groups, -1))
    patches = patches.movedim((1, 2), (0, 2 + rank))
    patches = patches.reshape(groups, batch * math.prod(pixels), depth)
    filters = widened(weight).unflatten(0, (groups, -1))
    filters = (filters if transposed else filters.transpose(1, 2)).movedim(2, -1)
    result = patches.bmm(filters.reshape(groups, depth, channels // groups))
    result = result.reshape(groups, batch, *pixels, channels // groups).movedim((0, -1), (1, 2))
    result = result.reshape(out.shape)
    return result if bias is None else result + bias.reshape(channels, *[1] * rank)


def _largest(x: Tensor, windows: _Windows) -> tuple[Tensor, Tensor]:
    """With its position in the plane: the first of equal numbers, or the last NaN."""
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    current().note_slow(*_POOLING)
    values, taps = windows.gather(x, least), windows.taps
    plane = x.shape[taps[0] :]
    places: Any = sum(at * math.prod(plane[n + 1 :]) for n, at in enumerate(windows.positions))
    best = values.amax(taps, keepdim=True)
    first = places.where((values == best) & windows.inside, math.prod(plane)).amin(taps)
    best = best.reshape(first.shape)
    return best, first.where(~best.isnan(), places.where(values.isnan(), 0).amax(taps))


def _max_pool(
    rank: int,
    out: Sequence[Tensor],
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    return _largest(x, _sliding(out[0], x, rank, kernel, stride or kernel, padding, dilation))


def _average_pool(
    rank: int,
    out: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: Any = None,
) -> Tensor:
    windows = _sliding(out, x, rank, kernel, stride or kernel, padding, 1)
    if divisor is None and counts_padding:
        axes = zip(windows.positions, x.shape[-rank:], _per_axis(rank, padding), strict=True)
        counted = reduce(mul, (position < size + pad for position, size, (pad,) in axes))
        divisor = counted.sum(windows.taps)
    return _average(x, windows, divisor)


def _average(x: Tensor, windows: _Windows, divisor: Any = None) -> Tensor:
    current().note_slow(*_POOLING)
    total = windows.gather(wide(x), 0).sum(windows.taps)
    divisor = windows.inside.sum(windows.taps) if divisor is None else divisor
    return torch.div(total, divisor, rounding_mode=None if x.is_floating_point() else "trunc")


def _adaptive_max_pool(rank: int, out: Sequence[Tensor], x: Tensor, _: Sizes) -> Any:
    return _largest(x, _adaptive(out[0], x, rank))


def _adaptive_average_pool(rank: int, out: Tensor, x: Tensor, _: Sizes) -> Tensor:
    return _average(x, _adaptive(out, x, rank))


def _max_unpool(rank: int, out: Tensor, x: Tensor, places: Tensor, *_: Any) -> Tensor:
    planes = torch.zeros_like(out).flatten(-rank)
    return planes.scatter(-1, places.flatten(-rank), x.flatten(-rank)).reshape(out.shape)


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(out: Tensor, gradient: Tensor, *args: Any) -> Tensor:
    planes, places = torch.zeros_like(out).flatten(-2), args[-1].flatten(-2)
    return planes.scatter_add(-1, places, gradient.flatten(-2)).reshape(out.shape)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    rule(f"max_unpool{_rank}d")(partial(_max_unpool, _rank))
