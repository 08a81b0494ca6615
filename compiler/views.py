"""Finds the memory that a traced tensor stands for.

torch traces every argument as dense, but at run time its outer strides are free. So a view of an
argument is restated in terms of the argument's axes, and then of its run-time strides.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor

from kernmill.errors import UnsupportedError
from kernmill.templates import symbolic
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, plain

_TORCH_FUNCTIONS = {
    "FloorDiv": symbolic.div,
    "CleanDiv": symbolic.div,
    "Mod": symbolic.mod,
    "PythonMod": symbolic.mod,
    "Min": symbolic.least,
    "Max": symbolic.most,
}


class Sizes:
    """Translates torch's symbolic sizes into expressions of the sizes that the user named."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}  # By torch's symbol.
        self._known: dict[Any, Size] = {}

    def name(self, size: Any, name: str) -> None:
        self.names[size.node.expr] = name
        self._known[size.node.expr] = symbolic.symbol(name)

    def __call__(self, size: Any) -> Size:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else size

    def layout(self, tensor: Tensor) -> tuple[tuple[Size, ...], tuple[Size, ...], Size]:
        """The shape, the strides and the offset."""
        shape, strides = tuple(map(self, tensor.shape)), tuple(map(self, tensor.stride()))
        return shape, strides, self(tensor.storage_offset())

    def _convert(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            kind, operands = type(expr).__name__, [self._convert(a) for a in expr.args]
            if kind == "Max" and len(operands) == 2 and operands[0] == 1:
                self._known[expr] = operands[1]  # torch's way to keep an empty tensor's strides up.
            elif kind in _TORCH_FUNCTIONS:
                self._known[expr] = reduce(_TORCH_FUNCTIONS[kind], operands)
            elif kind in ("Add", "Mul") or (kind == "Pow" and operands[1] > 0):
                self._known[expr] = plain(sympy.expand(expr.func(*operands)))
            else:
                raise UnsupportedError(
                    f"the size {expr} depends on data, or on more than integer arithmetic"
                )
        return self._known[expr]


def memory(tensor: Tensor) -> int:
    """Equal for a traced tensor and its views."""
    return tensor.untyped_storage()._cdata


def memory_order(strides: Sequence[Size]) -> tuple[int, ...]:
    """The axes from the slowest to the fastest, taking dynamic sizes to be large."""

    def estimate(stride: Size) -> int:
        stride = sympy.sympify(stride)
        return int(stride.subs(dict.fromkeys(stride.free_symbols, 1009)))

    return tuple(sorted(range(len(strides)), key=lambda axis: -estimate(strides[axis])))


def restate(view: View, traced: Sequence[Size], actual: Sequence[Size]) -> View | None:
    """The view, were its storage's strides `actual` and not `traced`.

    None if one of its axes may run across several of the storage's, which then must be dense.
    """
    sizes = view.storage.shape
    axes = [axis for axis in memory_order(traced) if sizes[axis] != 1 and traced[axis] != 0]
    reach: dict[int, Size] = dict.fromkeys(axes, 0)

    def steps(distance: Size) -> dict[int, Size] | None:
        """A distance in memory as steps along each axis."""
        found: dict[int, Size] = dict.fromkeys(axes, 0)
        for term in sympy.Add.make_args(sympy.expand(distance)):
            for axis in axes:
                quotient = term / traced[axis]
                if quotient.is_Rational:
                    quotient = sympy.Integer(math.trunc(quotient))
                elif sympy.fraction(quotient)[1] != 1:
                    continue
                found[axis] += quotient
                term = sympy.expand(term - quotient * traced[axis])
            if term != 0:
                return None
        return found

    moves = []
    for distance, count in ((view.offset, 2), *zip(view.strides, view.shape, strict=True)):
        if (move := steps(distance if count != 1 else 0)) is None:
            return None
        for axis in axes:
            reach[axis] += move[axis] * (count - 1)
        if any(not sympy.sympify(move[axis]).is_nonnegative for axis in axes[1:]):
            return None
        moves.append(plain(sympy.sympify(sum(move[axis] * actual[axis] for axis in axes))))
    if any(not sympy.expand(sizes[axis] - 1 - reach[axis]).is_nonnegative for axis in axes[1:]):
        return None
    return View(view.storage, view.shape, tuple(moves[1:]), moves[0])
