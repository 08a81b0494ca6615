"""Writes the body of one MLIR function, with its integer arithmetic done once."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

from kernmill.runtime.expr import Expr
from kernmill.templates.symbolic import Size, plain, to_expr

_ARITHMETIC = {
    "add": "addi",
    "sub": "subi",
    "mul": "muli",
    "div": "floordivsi",
    "min": "minsi",
    "max": "maxsi",
    "shr": "shrui",
    "and": "andi",
    "or": "ori",
    "xor": "xori",
}
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle"}


class Value(NamedTuple):
    """A tensor, with the index values of its dynamic sizes."""

    name: str
    type: str
    dims: tuple[str, ...] = ()

    @property
    def sized(self) -> str:
        return self.type + self.dim_list

    @property
    def dim_list(self) -> str:
        return f"{{{', '.join(self.dims)}}}" if self.dims else ""


class Body:
    elements: ClassVar = {"u8": "i8", "fp8": "i8", "bool": "i1"}  # Where MLIR's names differ.

    def __init__(self, inputs: Iterable[str]) -> None:
        """`inputs` name the function's i64 arguments, of which it takes those that are used."""
        self.lines: list[str] = []
        self.inputs = {name: f"%input{number}" for number, name in enumerate(inputs)}
        self.used: set[str] = set()
        self._emitted: dict[str, str] = {}

    def emit(self, operation: str, results: int = 1) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name}{f':{results}' if results > 1 else ''} = {operation}")
        return name

    def pure(self, operation: str) -> str:
        if operation not in self._emitted:
            self._emitted[operation] = self.emit(operation)
        return self._emitted[operation]

    def i64(self, expr: Expr) -> str:
        if isinstance(expr, int):
            return self.pure(f"arith.constant {expr} : i64")
        if isinstance(expr, str):
            self.used.add(expr)
            return self.inputs[expr]
        if expr[0] == "mod":  # It has the divisor's sign, as in Python.
            return self.i64(("sub", expr[1], ("mul", ("div", *expr[1:]), expr[2])))
        if expr[0] in _COMPARISONS:
            return self.i64(("select", expr, 1, 0))
        if expr[0] == "select":
            flag, operands = self.flag(expr[1]), ", ".join(map(self.i64, expr[2:]))
            return self.pure(f"arith.select {flag}, {operands} : i64")
        operands = ", ".join(map(self.i64, expr[1:]))
        return self.pure(f"arith.{_ARITHMETIC[expr[0]]} {operands} : i64")

    def flag(self, expr: Expr) -> str:
        """Whether it is not zero, as an i1."""
        if not (isinstance(expr, tuple) and expr[0] in _COMPARISONS):
            expr = "ne", expr, 0
        operands = ", ".join(map(self.i64, expr[1:]))
        return self.pure(f"arith.cmpi {_COMPARISONS[expr[0]]}, {operands} : i64")

    def index(self, size: Size) -> str:
        return self.pure(f"arith.index_cast {self.i64(to_expr(size))} : i64 to index")

    def word(self, size: Size, high: bool = False) -> str:
        expr = ("shr", to_expr(size), 32) if high else to_expr(size)
        return self.pure(f"arith.trunci {self.i64(expr)} : i64 to i32")

    def tensor(self, name: str, dtype: str, shape: Sequence[Size]) -> Value:
        sizes = [plain(size) for size in shape]
        axes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in sizes)
        dims = tuple(self.index(size) for size in sizes if not isinstance(size, int))
        return Value(name, f"tensor<{axes}{self.elements.get(dtype, dtype)}>", dims)

    def with_own_dims(self, value: Value) -> Value:
        """The value, with dynamic sizes that are read from it rather than computed."""
        sizes = value.type.removeprefix("tensor<").split("x")
        axes = [self.index(axis) for axis, size in enumerate(sizes) if size == "?"]
        dims = (self.emit(f"tensor.dim {value.name}, {axis} : {value.type}") for axis in axes)
        return value._replace(dims=tuple(dims))
