"""Sorts, and searches of sorted rows. Every sort is stable, and NaN is the largest number."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.passes.aten.conversions import compared, widened
from kernmill.compiler.passes.aten.indexing import pick, pick_each
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.reductions import on_rows
from kernmill.compiler.passes.aten.table import aten, is_empty, rule

_SIZE_BITS = 31


@rule("topk")
def _topk(
    out: Sequence[Tensor], x: Tensor, count: Any, axis: int = -1, largest: bool = True, *_: Any
) -> list[Tensor]:
    def first(keys: Tensor) -> Tensor:
        order = {"order": current().blank((keys.shape[0], count), torch.int32)}
        return current().launch("sort", order, keys=keys, descending=largest)[0].long()

    x = torch.atleast_1d(x)
    current().expect_narrow(x.shape[axis], "keys in a row to sort")
    order = on_rows(widened(x), axis, first)
    return [each.reshape(out[0].shape) for each in (pick_each(x, axis, order), order)]


@rule("sort")
def _sort(
    out: Sequence[Tensor], x: Tensor, dim: int = -1, descending: bool = False, **_: Any
) -> list[Tensor]:
    return _topk(out, x, x.shape[dim] if x.dim() else 1, dim, descending)


def _ranked(out: Sequence[Tensor], x: Tensor, axis: int, rank: Tensor) -> list[Tensor]:
    """The value of a given rank in each row, and its position."""
    return [pick_each(each, axis, rank).reshape(out[0].shape) for each in x.sort(axis)]


@rule("kthvalue")
def _kthvalue(out: Sequence[Tensor], x: Tensor, k: int, axis: int = -1, *_: Any) -> list[Tensor]:
    found = torch.atleast_1d(x).topk(k, axis, largest=False)
    return [each.narrow(axis, k - 1, 1).reshape(out[0].shape) for each in found]


def _median(skips_nan: bool, out: Sequence[Tensor], x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    x = torch.atleast_1d(x)
    numbers = (~x.isnan()).sum(axis, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    return _ranked(out, x, axis, middle.where(skips_nan | (numbers == x.shape[axis]), numbers))


def _median_of_all(skips_nan: bool, out: Tensor, x: Tensor) -> Tensor:
    return _median(skips_nan, [out], x.reshape(x.numel()), 0)[0]


rule("median.dim")(partial(_median, False))
rule("nanmedian.dim")(partial(_median, True))
rule("median.default")(partial(_median_of_all, False))
rule("nanmedian.default")(partial(_median_of_all, True))


@rule("searchsorted")
def _searchsorted(
    out: Tensor,
    bounds: Tensor,
    values: Any,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """A binary search, which takes torch's steps even where the bounds are not sorted."""
    low = torch.zeros(out.shape, dtype=torch.int64)
    if is_empty(bounds):
        return low
    bounds, values = compared(bounds if sorter is None else bounds.gather(-1, sorter), values)
    high = low + (length := bounds.shape[-1])
    for _step in range(length.bit_length() if isinstance(length, int) else _SIZE_BITS):
        middle = (low + high) >> 1
        probe = middle.clamp(max=length - 1)
        bound = (pick if bounds.dim() == 1 else pick_each)(bounds, -1, probe)
        stops = (bound > values if right or side == "right" else bound >= values) | (low == high)
        low, high = low.where(stops, middle + 1), middle.where(stops, high)
    return low


@rule("bucketize")
def _bucketize(out: Tensor, values: Any, bounds: Tensor, **options: Any) -> Tensor:
    return aten.searchsorted(bounds, values, **options)
