"""Elementary functions, within a few ulps of the exact f32 result for every argument.

The primitives `exp`, `log`, `tanh` and `erf` are that good in f32. The others are computed in f64,
from series that are exact to about 1e-12.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor

from kernmill.compiler.passes.aten.conversions import elementwise, pointwise, promoted, wide
from kernmill.compiler.passes.aten.recorder import current
from kernmill.compiler.passes.aten.table import Refused, aten, rule

_LEAST_NORMAL = 2.0**-126  # IREE's `exp` and `log` know no smaller number.
_LIMB = 29  # Bits. Times an f32, a limb is exact in f64.
_TURNS = int(2 ** (7 * _LIMB) / (2 * sympy.pi.evalf(70)))  # In a radian.
_TURN_LIMBS = [(_TURNS >> (7 - n) * _LIMB) % 2**_LIMB * 2.0 ** (-n * _LIMB) for n in range(1, 8)]


def _native(op: Any, x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        raise Refused(f"it needs {op._opname} in f64")
    return elementwise(op, x)


pointwise("tanh")(partial(_native, aten.tanh.default))
pointwise("erf")(partial(_native, aten.erf.default))
pointwise("expm1")(partial(_native, aten.expm1.default))
pointwise("log1p")(partial(_native, aten.log1p.default))
pointwise("sqrt")(partial(elementwise, aten.sqrt.default))
pointwise("rsqrt")(lambda x: x.sqrt().reciprocal())
pointwise("sigmoid")(lambda x: (small := (-x.abs()).exp()).where(x < 0, 1) / (1 + small))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@pointwise("exp")
def _exp(x: Tensor) -> Tensor:
    """In f64, the series of a small part of x, squared again and again."""
    if x.dtype != torch.float64:
        if current().prints:
            return _native(aten.exp.default, x)
        is_tiny = x < math.log(_LEAST_NORMAL)
        power = _native(aten.exp.default, torch.where(is_tiny, x * 0.5, x))
        return power * power.where(is_tiny, 1)
    power = _polynomial(x.clamp(-192, 192) / 512, [1 / math.factorial(n) for n in range(12)])
    for _ in range(9):
        power = power * power
    return power


@pointwise("log")
def _log(x: Tensor) -> Tensor:
    """In f64, the nearest integer, and the series of atanh for what is left."""
    if x.dtype != torch.float64:
        is_tiny = x < _LEAST_NORMAL
        log = _native(aten.log.default, torch.where(is_tiny, x * 2.0**24, x))
        return torch.where(is_tiny, log - 24 * math.log(2), log)
    whole = (2 * x.sqrt().float().log() + 0.5).floor().double()
    rest = x * (-whole).exp()
    ratio = (rest - 1) / (rest + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 19, 2)])
    return (whole + series).where(whole.isfinite(), whole)


pointwise("exp2")(lambda x: (wide(x) * math.log(2)).exp())
pointwise("log2")(lambda x: wide(x).log() / math.log(2))
pointwise("log10")(lambda x: wide(x).log() / math.log(10))
pointwise("hypot")(lambda a, b: _hypot(wide(a), wide(b)))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b).sqrt().masked_fill(a.isinf() | b.isinf(), math.inf)


@rule("pow")
def _pow(out: Tensor, base: Any, exponent: Any) -> Tensor:
    x, y = promoted((base, exponent), out.dtype)
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if isinstance(exponent, int | float) and exponent in range(-16, 17):
        power = _whole_power(x if abs(exponent) <= 3 else wide(x), abs(int(exponent)))
        return power if exponent >= 0 else power.reciprocal()
    return _real_power(wide(x), wide(y)) if x.is_floating_point() else _integer_power(x, y)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else torch.ones_like(x)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _real_power(x: Tensor, y: Tensor) -> Tensor:
    """With the special cases of C's `pow`."""
    size = (y * x.abs().log()).masked_fill((y == 0) | ((x.abs() == 1) & y.isinf()), 0).exp()
    is_whole, is_even = y.floor() == y, (y / 2).floor() == y / 2
    power = torch.where(x.signbit() & is_whole & ~is_even, -size, size)
    return power.masked_fill((x < 0) & x.isfinite() & ~is_whole, math.nan).masked_fill(x == 1, 1)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    power, square = torch.ones_like(x), x
    for bit in range(8 * y.itemsize - 1):
        power = torch.where(y & 1 << bit != 0, power * square, power)
        square = square * square
    return power.where((y >= 0) | (x.abs() == 1), 0)


def _sine(x: Tensor, phase: float) -> Tensor:
    """sin(x + phase turns). Whole turns are taken off exactly, after Payne and Hanek (1983)."""

    def fraction(turns: Tensor) -> Tensor:
        return turns - (turns + 0.5).floor()

    x = wide(x)
    turns = fraction(x * _TURN_LIMBS[0]) + phase
    for limb in _TURN_LIMBS[1:]:
        turns = fraction(turns + fraction(x * limb))
    mirrored = torch.where(turns < 0, -0.5 - turns, 0.5 - turns)
    angle = turns.where(turns.abs() <= 0.25, mirrored) * (2 * math.pi)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
    return angle * _polynomial(angle * angle, series)


pointwise("sin")(lambda x: _sine(x, 0).where(x != 0, x))
pointwise("cos")(lambda x: _sine(x, 0.25))
pointwise("tan")(lambda x: wide(x).sin() / wide(x).cos())


@pointwise("atan")
def _atan(x: Tensor) -> Tensor:
    """The series, after halving the angle three times."""
    x = wide(x).clamp(-1e100, 1e100)
    for _ in range(3):
        x = x / (1 + (1 + x * x).sqrt())
    return x * _polynomial(x * x, [8 * (-1) ** n / (2 * n + 1) for n in range(7)])


@pointwise("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = wide(y), wide(x)
    slope = (y / x).abs().masked_fill(y.abs() == x.abs(), 1).masked_fill((y == 0) & (x == 0), 0)
    angle = slope.atan()
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


pointwise("angle")(lambda x: torch.where(x < 0, math.pi, x.where(x.isnan(), 0)))
pointwise("asin")(lambda x: ((x := wide(x)) / (1 - x * x).sqrt()).atan())
pointwise("acos")(lambda x: 2 * ((1 - (x := wide(x))) / (1 + x)).sqrt().atan())
pointwise("cosh")(lambda x: ((power := wide(x).exp()) + 1 / power) / 2)
pointwise("acosh")(lambda x: ((x := wide(x)) + (x - 1).sqrt() * (x + 1).sqrt()).log())


def _odd(x: Tensor, away_from_zero: Tensor) -> Tensor:
    """For functions that are x near 0, where their formulas cancel."""
    return x.where(x.abs() < 2.0**-12, away_from_zero.copysign(x))


pointwise("sinh")(lambda x: _odd(x, ((power := wide(x).exp()) - 1 / power) / 2))
pointwise("asinh")(lambda x: _odd(x, ((size := wide(x).abs()) + (size * size + 1).sqrt()).log()))
pointwise("atanh")(lambda x: _odd(x, ((1 + wide(x)) / (1 - wide(x))).log() / 2))


@pointwise("erfc")
def _erfc(x: Tensor) -> Tensor:
    """The trapezoidal rule on its integral, less the pole (Chiarella and Reichel, 1968)."""
    size, step = wide(x).abs(), 0.65
    square = size * size
    total = 1 / square
    for node in ((n * step) ** 2 for n in range(1, 8)):
        total = total + 2 * math.exp(-node) / (square + node)
    pole = (2 / ((size * (2 * math.pi / step)).exp() - 1)).where(size < math.pi / step, 0)
    tail = (step / math.pi * size * (-square).exp() * total - pole).where(~size.isinf(), 0)
    return torch.where(x < 0.125, 1 - wide(x.erf()), tail)
