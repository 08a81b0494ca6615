"""Integer expressions, as artifacts store them: a number, a name, or (operator, *operands)."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

Expr: TypeAlias = int | str | tuple[Any, ...]

# The vocabulary is part of the artifact format: add to it, but never change an entry.
_PYTHON = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} // {})",
    "mod": "({} % {})",
    "quot": "({0} // {1} if {0} * {1} >= 0 else -(-{0} // {1}))",  # Rounds toward zero.
    "min": "min({}, {})",
    "max": "max({}, {})",
    "and": "({} & {})",
    "or": "({} | {})",
    "xor": "({} ^ {})",
    "shl": "({} << {})",
    "shr": "({} >> {})",
    "eq": "int({} == {})",
    "ne": "int({} != {})",
    "lt": "int({} < {})",
    "le": "int({} <= {})",
    "select": "({1} if {0} else {2})",
}


@cache
def _function(operator: str) -> Callable[..., int]:
    return eval("lambda a, b, c=0: " + _PYTHON[operator].format("a", "b", "c"))


def fold(expr: Expr, values: Mapping[str, int | str]) -> int | str:
    """Evaluate what can be. A name may stand for Python source, and the result then is source."""
    if isinstance(expr, int):
        return expr
    if isinstance(expr, str):
        return values[expr]
    operands = [fold(operand, values) for operand in expr[1:]]
    if all(isinstance(operand, int) for operand in operands):
        return _function(expr[0])(*operands)
    return _PYTHON[expr[0]].format(*operands)


def names(expr: object) -> Iterator[str]:
    """Those that it uses. A `ValueError` if it is no expression."""
    match expr:
        case int():
            pass
        case str():
            yield expr
        case (str(operator), *operands) if operator in _PYTHON and len(operands) == (
            3 if operator == "select" else 2
        ):
            for operand in operands:
                yield from names(operand)
        case _:
            raise ValueError(f"{expr!r} is no expression")


def evaluate(expr: Expr, values: Mapping[str, int]) -> int:
    return int(fold(expr, values))
