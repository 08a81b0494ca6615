"""Finds the memory that a traced tensor stands for.

torch traces every argument as dense, but at run time its outer strides are free. So a view of an
argument is restated in terms of the argument's axes, and then of its run-time strides.
"""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import permutations
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.functions import Max, Min

from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.manifest import Check
from kernmill.runtime.expr import Expr
from kernmill.templates import symbolic
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, plain, to_expr

_TORCH_FUNCTIONS = {
    "FloorDiv": symbolic.div,
    "CleanDiv": symbolic.div,
    "Mod": symbolic.mod,
    "PythonMod": symbolic.mod,
    "Min": symbolic.least,
    "Max": symbolic.most,
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le"}


class Sizes:
    """Translates torch's symbolic sizes into expressions of the sizes that the user named."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}  # By torch's symbol.
        self.checks: list[Check] = []  # That no divisor is 0.
        self._known: dict[Any, Size] = {}

    def name(self, size: Any, name: str) -> None:
        self.names[size.node.expr] = name
        self._known[size.node.expr] = symbolic.symbol(name)

    def __call__(self, size: Any) -> Size:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else size

    def layout(
        self, tensor: Tensor, base: Tensor | None = None
    ) -> tuple[tuple[Size, ...], tuple[Size, ...], Size]:
        """The shape, the strides and the offset, of a tensor that may be a view of `base`."""
        shapes: list[Any] = [*tensor.shape, *(() if base is None else base.shape)]
        sizes = [size.node.expr for size in shapes if isinstance(size, torch.SymInt)]

        def distance(given: Any) -> Size:
            is_dynamic = isinstance(given, torch.SymInt)
            return self._convert(_unless_empty(given.node.expr, sizes)) if is_dynamic else given

        strides = tuple(map(distance, tensor.stride()))
        return tuple(map(self, tensor.shape)), strides, distance(tensor.storage_offset())

    def check(self, condition: Any, what: str) -> Check:
        """Refuses the calls in which one of torch's conditions on sizes is false."""
        shown = str(condition.xreplace(self._known))
        return Check(1, self._truth(condition), f"expected {shown}, for which {what} is compiled")

    def _truth(self, condition: Any) -> Expr:
        if isinstance(condition, sympy.And | sympy.Or):
            name = type(condition).__name__.lower()
            return reduce(lambda a, b: (name, a, b), map(self._truth, condition.args))
        condition = condition if condition.rel_op in _RELATIONS else condition.reversed
        return _RELATIONS[condition.rel_op], *(to_expr(self._convert(n)) for n in condition.args)

    def _convert(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            kind, operands = type(expr).__name__, [self._convert(a) for a in expr.args]
            if kind.endswith(("Div", "Mod")) and not isinstance(divisor := operands[1], int):
                message = f"expected a size {divisor} other than 0, as the function divides by it"
                self.checks.append(Check(1, ("ne", to_expr(divisor), 0), message))
            if kind in _TORCH_FUNCTIONS:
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


def _unless_empty(distance: Any, sizes: Sequence[Any]) -> Any:
    """torch's strides have a `Max` or `Min` that matters only where one of the sizes is 0."""

    def settled(bound: Any) -> Any:
        for low, high in permutations(bound.args) if len(bound.args) == 2 else ():
            if (ratio := high / low).is_integer and any((n / ratio).is_integer for n in sizes):
                return high if isinstance(bound, Max) else low
        return bound

    return distance.replace(lambda part: isinstance(part, Max | Min), settled)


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
