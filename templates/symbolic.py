"""Sizes that are known only at run time, as SymPy expressions in the artifacts' vocabulary.

SymPy's own floor, Min and Max try to prove things about their operands, which is slow. These
functions only fold numbers.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import sympy

from kernmill.runtime.expr import Expr

Size: TypeAlias = Any  # An int or a SymPy expression.


def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def plain(size: Size) -> Size:
    """An int, if the size is a number."""
    return int(size) if isinstance(size, sympy.Integer) else size


def _function(name: str, fold: Callable[[int, int], int]) -> Callable[[Size, Size], Size]:
    def evaluate(cls: type, a: Size, b: Size) -> Size:
        if a.is_Integer and b.is_Integer and not (b == 0 and name in ("div", "mod")):
            return sympy.Integer(fold(int(a), int(b)))
        return a if name == "div" and b == 1 else None

    function = type(name, (sympy.Function,), {"eval": classmethod(evaluate), "is_integer": True})

    def call(a: Size, b: Size) -> Size:
        return fold(a, b) if type(a) is type(b) is int and b else plain(function(a, b))

    return call


div = _function("div", operator.floordiv)
mod = _function("mod", operator.mod)
least = _function("min", min)
most = _function("max", max)
at_most = _function("le", lambda a, b: int(a <= b))  # 1 or 0


def ceil_div(a: Size, b: Size) -> Size:
    return div(a + b - 1, b)


def round_up(a: Size, b: Size) -> Size:
    return ceil_div(a, b) * b


def substitute(size: Size, name: str, value: int) -> Size:
    return plain(sympy.sympify(size).subs(symbol(name), value))


def to_expr(size: Size) -> Expr:
    """The form in which manifests store a size, and from which MLIR is written."""
    size = plain(size)
    if isinstance(size, int):
        return size
    if size.is_Symbol:
        return size.name
    operands = [to_expr(operand) for operand in size.args]
    if size.is_Pow:
        operands = [operands[0]] * int(size.exp)
    name = "add" if size.is_Add else "mul" if size.is_Mul or size.is_Pow else type(size).__name__
    return reduce(lambda a, b: (name, a, b), operands)
