"""Fake tensors and symbolic integers that stand for a region's inputs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.frontend.trace import EXAMPLE_SIZES
from kernmill.compiler.frontend.views import Sizes
from kernmill.runtime.expr import Expr
from kernmill.templates.operands import Real, View
from kernmill.templates.symbolic import Size, to_expr

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def evaluate(expr: Expr, symbol: Callable[[str], Any]) -> Any:
    """A size as torch traces it."""
    if isinstance(expr, tuple):
        return _OPERATORS[expr[0]](*(evaluate(operand, symbol) for operand in expr[1:]))
    return symbol(expr) if isinstance(expr, str) else expr


def make(inputs: Sequence[Any], shape_env: Any, sizes: Sizes) -> list[Any]:
    """Call it in a `FakeTensorMode`. `sizes` learns the names of torch's symbols."""
    symbols: dict[str, Any] = {}

    def symbol(name: str) -> Any:
        if name not in symbols:
            hint = (EXAMPLE_SIZES.get() or {}).get(name, 1009 + 2 * len(symbols))
            source = ConstantSource(f"size{len(symbols)}")
            created = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
            symbols[name] = shape_env.create_symintnode(created, hint=hint)
            sizes.name(symbols[name], name)
        return symbols[name]

    def size(given: Size) -> Any:
        return evaluate(to_expr(sympy.sympify(given)), symbol)

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, View):
            return torch.empty([*map(size, operand.shape)], dtype=torch_dtype(operand.dtype))
        return torch.empty((), dtype=torch.float32) if isinstance(operand, Real) else size(operand)

    return [stand_in(operand) for operand in inputs]
