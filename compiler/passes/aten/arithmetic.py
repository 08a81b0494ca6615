"""Arithmetic, comparisons, logic and rounding."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.passes.aten.conversions import (
    as_tensor,
    compared,
    elementwise,
    pointwise,
    promoted,
    wide,
)
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import Refused, aten, rule

_QUOTIENT_BITS = 28  # Times an f32, a quotient of so many bits is exact in f64.


def _linear(op: Any, out: Tensor, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    a, b = promoted((a, b), out.dtype)
    scaled = isinstance(alpha, torch.SymInt) or alpha != 1
    return elementwise(op, a, b * alpha if scaled else b)


rule("add")(partial(_linear, aten.add.Tensor))
rule("sub")(partial(_linear, aten.sub.Tensor))
rule("rsub")(lambda out, a, b, alpha=1: _linear(aten.sub.Tensor, out, b, a, alpha))
pointwise("mul")(partial(elementwise, aten.mul.Tensor))
pointwise("reciprocal")(lambda x: aten.div(1.0, x))


@pointwise("neg")
def _neg(x: Tensor) -> Tensor:
    return elementwise(aten.neg.default, x) if x.is_floating_point() else 0 - x


@pointwise("abs")
def _abs(x: Tensor) -> Tensor:
    return elementwise(aten.abs.default, x) if x.is_floating_point() else x.where(x >= 0, -x)


@rule("div")
def _div(out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _floor_divide(out, a, b)
    if not out.is_floating_point():
        return _truncating_division(out, a, b)[0]
    quotient = elementwise(aten.div.Tensor, *promoted((a, b), out.dtype))
    if not rounding_mode:
        return quotient
    is_scalar = not isinstance(b, Tensor) or str(b.numel()) == "1"  # Else torch rounds first.
    return (quotient if is_scalar else quotient.to(out.dtype)).trunc()


def _truncating_division(out: Tensor, a: Any, b: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The quotient, remainder and divisor of integers. x86 traps on 0, and on the least by -1."""
    is_safe = isinstance(b, int) and b % (1 << 8 * out.itemsize) != 0
    a, b = promoted((a, b), out.dtype)
    if not is_safe:
        current().expect(b != 0, "integer division: expected a divisor other than 0, got 0")
    safe = b.where((b != 0) & (b != -1), 1)
    quotient = elementwise(aten.div.Tensor_mode, a, safe, rounding_mode="trunc")
    quotient = quotient.where(b != -1, -a)
    return quotient, a - quotient * b, b


@rule("fmod")
def _fmod(out: Tensor, a: Any, b: Any) -> Tensor:
    """Of floats, a long division. IREE's own takes one step, and loses all digits."""
    if not out.is_floating_point():
        return _truncating_division(out, a, b)[1]
    a, b = (wide(as_tensor(operand, out.dtype)) for operand in (a, b))
    rest, divisor, kind = a.abs(), b.abs(), torch.finfo(out.dtype)
    bits = math.log2(kind.max) - math.log2(kind.tiny * kind.eps)
    for shift in reversed(range(0, math.ceil(bits), _QUOTIENT_BITS)):
        step = divisor * 2.0**shift
        rest = rest - (rest / step).floor() * step
    return rest.copysign(a).where(~(a.abs() < divisor), a)


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether truncating a quotient has rounded it up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@rule("remainder")
def _remainder(out: Tensor, a: Any, b: Any) -> Tensor:
    rest, b = _fmod(out, a, b), as_tensor(b, out.dtype)
    return torch.where(_wraps(rest, b), rest + b, rest)


@rule("floor_divide")
def _floor_divide(out: Tensor, a: Any, b: Any) -> Tensor:
    if not out.is_floating_point():
        quotient, rest, b = _truncating_division(out, a, b)
        return quotient - _wraps(rest, b).int()
    a, b = map(wide, promoted((a, b), out.dtype))
    floor = (a / b).floor()  # In f64, no quotient of two f32s rounds up to a small integer.
    below = torch.where(b.isinf() & _wraps(a, b), -1.0, floor)
    return below.where(a.isfinite() | (b == 0), math.nan).where(~b.isnan(), b)


@rule("_assert_async")
def _assert(out: None, holds: Tensor, message: str = "expected a true condition") -> None:
    current().expect(holds, f"torch._assert_async: {message}")


def _comparison(op: Any, swapped: bool, out: Tensor, a: Any, b: Any) -> Tensor:
    return elementwise(op, *compared(*((b, a) if swapped else (a, b))), dtype=torch.bool)


rule("eq")(lambda out, a, b: ~aten.ne(a, b))  # torch-mlir takes x == x for true, even of NaN.
rule("lt")(partial(_comparison, aten.lt.Tensor, False))
rule("le")(partial(_comparison, aten.le.Tensor, False))
rule("gt")(partial(_comparison, aten.lt.Tensor, True))
rule("ge")(partial(_comparison, aten.le.Tensor, True))
rule("ne")(partial(_comparison, aten.ne.Tensor, False))
rule("isnan")(lambda out, x: x != x)
rule("isinf")(lambda out, x: x.abs() == math.inf)
rule("isposinf")(lambda out, x: x == math.inf)
rule("isneginf")(lambda out, x: x == -math.inf)


@rule("where.self")
def _where(out: Tensor, condition: Tensor, a: Any, b: Any) -> Tensor:
    choices = as_tensor(a, out.dtype), as_tensor(b, out.dtype)
    return elementwise(aten.where.self, condition.bool(), *choices)


@rule("masked_fill")
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(out, mask, value, x)


@pointwise("maximum")
def _maximum(a: Tensor, b: Tensor) -> Tensor:
    return b.where((b > a) | b.isnan(), a)


@pointwise("minimum")
def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return b.where((b < a) | b.isnan(), a)


pointwise("clamp_min")(_maximum)
pointwise("clamp_max")(_minimum)
pointwise("fmax")(lambda a, b: b.where((b > a) | a.isnan(), a))
pointwise("fmin")(lambda a, b: b.where((b < a) | a.isnan(), a))
pointwise("relu")(lambda x: x.masked_fill(x < 0, 0))


@rule("clamp")
def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x.to(out.dtype)
    x = x if min is None else x.maximum(as_tensor(min, out.dtype))
    return x if max is None else x.minimum(as_tensor(max, out.dtype))


@rule("signbit")
def _signbit(out: Tensor, x: Tensor) -> Tensor:
    """It becomes `copysign` in backend/rewrites.py. For a GPU, LLVM cannot narrow that result."""
    return elementwise(aten.atan2.default, *promoted((1, x), torch.float32)) < 0


pointwise("sign", "sgn")(lambda x: (x > 0).int() - (x < 0).int())
pointwise("copysign")(lambda a, b: torch.where(b.signbit(), -a.abs(), a.abs()))


def _bitwise(op: Any, out: Tensor, a: Any, b: Any) -> Tensor:
    if out.dtype == torch.bool:
        return elementwise(op, as_tensor(a, torch.bool), as_tensor(b, torch.bool))
    return elementwise(op, *promoted((a, b), out.dtype))


rule("bitwise_and", "logical_and")(partial(_bitwise, aten.bitwise_and.Tensor))
rule("bitwise_or", "logical_or")(partial(_bitwise, aten.bitwise_or.Tensor))
rule("bitwise_xor", "logical_xor")(partial(_bitwise, aten.bitwise_xor.Tensor))
rule("bitwise_not")(lambda out, x: x.logical_not() if x.dtype == torch.bool else x ^ -1)
rule("logical_not")(lambda out, x: elementwise(aten.logical_not.default, x.bool()))


def _shift(count: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a count is one that LLVM defines, and the count, or else the largest such."""
    fits = (count >= 0) & (count < (bits := 8 * count.itemsize))
    return fits, count.where(fits, bits - 1)


@pointwise("bitwise_left_shift", "__lshift__")
def _left_shift(x: Tensor, count: Tensor) -> Tensor:
    fits, count = _shift(count)
    return elementwise(aten.bitwise_left_shift.Tensor, x, count).where(fits, 0)


@pointwise("bitwise_right_shift", "__rshift__")
def _right_shift(x: Tensor, count: Tensor) -> Tensor:
    return elementwise(aten.bitwise_right_shift.Tensor, x, _shift(count)[1])


def _rounding(op: Any, x: Tensor) -> Tensor:
    return elementwise(op, x) if x.is_floating_point() else x


pointwise("floor")(partial(_rounding, aten.floor.default))
pointwise("ceil")(partial(_rounding, aten.ceil.default))
pointwise("round.default")(partial(_rounding, aten.round.default))
pointwise("trunc")(lambda x: torch.where(x < 0, x.ceil(), x.floor()))
pointwise("frac")(lambda x: x - x.trunc())


@pointwise("round.decimals")
def _round_to(x: Tensor, decimals: int) -> Tensor:
    if not x.is_floating_point():
        raise Refused("torch rounds only floats to decimals")
    scale = 10.0 ** abs(decimals)
    return (x / scale).round() * scale if decimals < 0 else (x * scale).round() / scale
