"""Reductions and scans. Floats are summed in f64, so the error does not grow with the length."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from kernmill.compiler.backend.loop_body import LONGEST_HELD
from kernmill.compiler.passes.aten.conversions import constant, wide, widened
from kernmill.compiler.passes.aten.indexing import identity_of, pick
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.shapes import along
from kernmill.compiler.passes.aten.table import Refused, aten, is_empty, rule

Axes = Sequence[int] | int | None
_PRIMITIVES = {"sum": aten.sum.dim_IntList, "prod": aten.prod.dim_int}
_PRIMITIVES |= {"amax": aten.amax.default, "amin": aten.amin.default}
_WARP, _SHORT_ROW = 32, 16384
# By whether it is on a CPU, and along a row: the longest axis that is always reduced whole, the
# results that keep the threads busy, and the length of a part.
_SPLITS = {
    (True, True): (LONGEST_HELD, 8, 16384),
    (True, False): (1024, 8 << 10, 512),
    (False, True): (32768, 128, 16384),
    (False, False): (256, 128 << 10, 128),
}


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """None and an empty list mean all."""
    given = [axes] if isinstance(axes, int) else axes or range(x.dim())
    return sorted(axis % x.dim() for axis in given) if x.dim() else []


def _reduced(reduce: str, x: Tensor, axes: Axes, identity: int | None = None) -> Tensor:
    """The reduced axes are kept, with size 1."""
    chosen = _axes(x, axes)
    kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    if is_empty(x):
        if identity is None:
            raise Refused("an empty tensor has no extreme")
        return constant(identity, x.dtype).expand(kept)
    chosen = [axis for axis in chosen if str(x.shape[axis]) != "1"]
    if current().prints:
        return functools.reduce(partial(_along, reduce), chosen[::-1], x).reshape(kept)
    if chosen and x.itemsize == 8 and current().device in ("cuda", "hip"):
        return _on_gpu(reduce, x, chosen).to(x.dtype).reshape(kept)
    return _generated(reduce, x, chosen).reshape(kept)


def _along(reduce: str, x: Tensor, axis: int) -> Tensor:
    """Where there would be too few results for the threads, a long axis is reduced in parts."""
    length, results = x.shape[axis], math.prod(_without(x, [axis]))
    longest, enough, part = _SPLITS[current().device == "cpu", axis == x.dim() - 1]
    is_static = isinstance(length, int) and isinstance(results, int)
    if not is_static or length <= longest or results >= enough:
        return _primitive(reduce, x, [axis])
    divisors = (size for size in range(part, part // 16, -1) if length % size == 0)
    if spare := -length % (size := next(divisors, part)):
        shape = *x.shape[:axis], spare, *x.shape[axis + 1 :]
        x = torch.cat([x, constant(identity_of(reduce, x.dtype), x.dtype).expand(shape)], axis)
    return _along(reduce, _primitive(reduce, x.unflatten(axis, (-1, size)), [axis + 1]), axis)


def _without(x: Tensor, axes: list[int]) -> list[Any]:
    return [size for axis, size in enumerate(x.shape) if axis not in axes]


def _primitive(reduce: str, x: Tensor, axes: list[int]) -> Tensor:
    named = axes[0] if reduce == "prod" else axes
    return current().emit(_PRIMITIVES[reduce], x, named, False, like=(_without(x, axes), x.dtype))


def _generated(reduce: str, x: Tensor, axes: list[int]) -> Tensor:
    if not axes:
        return x
    if len(axes) > 1 and reduce != "sum":  # torch-mlir would take an axis at a time.
        x, axes = _as_rows(x, axes), [x.dim() - len(axes)]
    if reduce in ("sum", "prod") and current().may_fold(x):
        x = x.where(_opaque_truth(x, axes), 0)
    return _primitive(reduce, x, axes)


def _as_rows(x: Tensor, axes: list[int]) -> Tensor:
    """With those axes joined, as the last."""
    return x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))


def _opaque_truth(x: Tensor, axes: list[int]) -> Tensor:
    """Only LLVM sees that it holds. IREE adds a term once if it has folded it to a constant."""
    steps = (along(torch.arange(x.shape[axis], dtype=torch.int32), axis, x) for axis in axes)
    return functools.reduce(torch.add, steps) * 2 != 1


def _on_gpu(reduce: str, x: Tensor, axes: list[int]) -> Tensor:
    """IREE's reductions across a block take 32 bits. That is enough for the sum of a short row."""
    length = _count(x, axes)
    if isinstance(length, int) and length < _WARP:
        return _generated(reduce, x, axes)
    x, is_row = x.float() if x.is_floating_point() else x, axes[0] + len(axes) == x.dim()
    is_short = isinstance(length, int) and length % _WARP == 0 and length <= _SHORT_ROW
    if reduce == "sum" and x.is_floating_point() and is_row and is_short:
        return _generated(reduce, x, axes)
    x = _as_rows(x, axes)
    rows = x.reshape(math.prod(x.shape[:-1]), length)
    result = current().blank(rows.shape[:1], rows.dtype)
    return current().launch("reduce", {"out": result}, x=rows, reduce=reduce)[0]


def _total(x: Tensor, axes: Axes) -> Tensor:
    return _reduced("sum", wide(x), axes, 0)


def _count(x: Tensor, axes: Axes) -> Any:
    return math.prod(x.shape[axis] for axis in _axes(x, axes))


@rule("sum")
def _sum(out: Tensor, x: Tensor, axes: Axes = None, *_: Any, **__: Any) -> Tensor:
    return _total(x.to(out.dtype), axes).reshape(out.shape)


@rule("nansum")
def _nansum(out: Tensor, x: Tensor, axes: Axes = None, *_: Any, **__: Any) -> Tensor:
    return _sum(out, x.masked_fill(x.isnan(), 0), axes)


@rule("mean")
def _mean(out: Tensor, x: Tensor, axes: Axes = None, *_: Any, **__: Any) -> Tensor:
    return (_total(x.to(out.dtype), axes) / _count(x, axes)).reshape(out.shape)


@rule("prod")
def _prod(out: Tensor, x: Tensor, axis: Axes = None, *_: Any, **__: Any) -> Tensor:
    return _reduced("prod", wide(x.to(out.dtype)), axis, 1).reshape(out.shape)


@rule("var_mean")
def _var_mean(
    out: Sequence[Tensor], x: Tensor, axes: Axes = None, correction: Any = None, **_: Any
) -> tuple[Tensor, Tensor]:
    x = wide(x)
    count = constant(_count(x, axes), x.dtype)
    mean = _total(x, axes) / count
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    variance = _total((x - mean).square(), axes) / freedom
    return variance.reshape(out[0].shape), mean.reshape(out[0].shape)


@rule("std_mean")
def _std_mean(out: Sequence[Tensor], *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(out, *args, **options)
    return variance.sqrt(), mean


rule("var")(lambda out, *args, **options: _var_mean([out], *args, **options)[0])
rule("std")(lambda out, *args, **options: _std_mean([out], *args, **options)[0])


@rule("_softmax")
def _softmax(out: Tensor, x: Tensor, axis: int, *_: Any) -> Tensor:
    """Like torch's kernel, and unlike its decomposition, it divides once for each row."""
    powers = ((x := widened(x)) - x.amax(axis, keepdim=True)).exp()
    return powers * powers.sum(axis, keepdim=True).reciprocal()


def _nll_loss(op: Any, out: Any, x: Tensor, target: Tensor, weight: Any, *args: int) -> Any:
    """torch's own decomposition, which would round each weighted term to 16 bits."""
    weight = None if weight is None else widened(weight)
    return decomposition_table[op](widened(x), target, weight, *args)


rule("nll_loss_forward")(partial(_nll_loss, aten.nll_loss_forward.default))
rule("nll_loss2d_forward")(partial(_nll_loss, aten.nll_loss2d_forward.default))


def _extreme(reduce: str, out: Tensor, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return _reduced(reduce, widened(x), axes).reshape(out.shape)


rule("amax", "max.default")(partial(_extreme, "amax"))
rule("amin", "min.default")(partial(_extreme, "amin"))


@rule("any")
def _any(out: Tensor, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    if axes == []:  # Here it means none.
        return x.bool()
    return _reduced("amax", x.bool().int(), axes, 0).reshape(out.shape) > 0


rule("all")(lambda out, x, *args: ~_any(out, ~x.bool(), *args))


def _first_extreme(
    reduce: str, out: Sequence[Tensor], x: Tensor, axis: int, *_: Any
) -> list[Tensor]:
    """Its value and position. A NaN beats every number."""
    x = torch.atleast_1d(widened(x))
    best, length = _reduced(reduce, x, axis), x.shape[axis]
    dtype = torch.int32 if current().is_narrow(length) else torch.int64
    positions = along(torch.arange(length, dtype=dtype), axis, x)
    found = positions.where((x == best) | x.isnan(), length).amin(axis)
    return [best.reshape(out[0].shape), found.reshape(out[0].shape)]


def _position(reduce: str, out: Tensor, x: Tensor, axis: int | None = None, *_: Any) -> Tensor:
    return _first_extreme(reduce, [out], x.reshape(x.numel()) if axis is None else x, axis or 0)[1]


rule("max.dim")(partial(_first_extreme, "amax"))
rule("min.dim")(partial(_first_extreme, "amin"))
rule("argmax")(partial(_position, "amax"))
rule("argmin")(partial(_position, "amin"))


def on_rows(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of a matrix, whose rows are x along an axis."""
    *batch, length = (x := torch.atleast_1d(x).movedim(axis, -1)).shape
    result = function(x.reshape(math.prod(batch), length))
    return result.reshape(*batch, result.shape[1]).movedim(-1, axis)


def _cumulative(reduce: str, out: Tensor, x: Tensor, axis: int, **_: Any) -> Tensor:
    def scan(rows: Tensor) -> Tensor:
        result = current().blank(rows.shape, rows.dtype)
        return current().launch("scan", {"out": result}, x=rows, reduce=reduce)[0]

    x = x.to(out.dtype)
    return on_rows(widened(x) if x.is_floating_point() else x.long(), axis, scan).reshape(out.shape)


rule("cumsum")(partial(_cumulative, "sum"))
rule("cumprod")(partial(_cumulative, "prod"))


def _doubling(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Hillis and Steele's scan, for a static length."""
    positions = torch.arange(length := int(x.shape[axis]))
    for reach in (1 << step for step in range((length - 1).bit_length())):
        combined = combine(pick(x, axis, positions - reach), x)
        x = combined.where(along(positions >= reach, axis, x), x)
    return x


@rule("logcumsumexp")
def _logcumsumexp(out: Tensor, x: Tensor, axis: int) -> Tensor:
    return _doubling(torch.atleast_1d(widened(x)), axis, torch.logaddexp).reshape(out.shape)


def _running_extreme(better: Any, out: Sequence[Tensor], x: Tensor, axis: int) -> list[Tensor]:
    x = torch.atleast_1d(x)
    best = _doubling(x, axis, better)
    marks = along(torch.arange(x.shape[axis]), axis, x).where((x == best) | x.isnan(), 0)
    return [each.reshape(out[0].shape) for each in (best, _doubling(marks, axis, torch.maximum))]


rule("cummax")(partial(_running_extreme, torch.maximum))
rule("cummin")(partial(_running_extreme, torch.minimum))
