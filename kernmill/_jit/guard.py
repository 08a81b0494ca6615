"""A guard: straight-line Python that walks a function's state as its trace did.

It starts from the function and its object arguments, checks every constant on the way, and returns
the tensors and weights that it finds. It goes by structure, so it holds none of those objects, and
passes for any others that are like them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernmill.runtime.call.unrolled import Unrolled

_FIRST_LINE = 3  # After the function's own, and the one that names its values.


class Guard(NamedTuple):
    state: Callable[[Sequence[Any]], list[Any]]  # Raises if something has changed.
    lines: list[str]
    labels: list[str]  # What each line looks at, such as "self.layers['0'].training".

    def change(self, roots: Sequence[Any]) -> str | None:
        """The first thing that is not as it was in the trace."""
        try:
            self.state(roots)
        except Exception as why:
            line: Any = why.__traceback__.tb_next  # type: ignore[union-attr]
            return self.labels[line.tb_lineno - _FIRST_LINE]
        return None


def differs(value: Any, constant: Any) -> bool:
    """1 is not 1.0, nor 0.0 -0.0, but NaN is NaN."""
    if type(value) is not type(constant):
        return True
    if isinstance(value, float | complex | np.generic):
        return repr(value) != repr(constant)
    if isinstance(value, np.ndarray):
        same_kind = (value.dtype, value.shape) == (constant.dtype, constant.shape)
        return not same_kind or value.tobytes() != constant.tobytes()
    return bool(value != constant)


class GuardWriter:
    """The roots are v0, v1 and so on. Expressions are Python source."""

    def __init__(self, roots: int) -> None:
        self._code = Unrolled(roots)
        self._lines: dict[str, str] = {}  # With their labels. No line is needed twice.
        self._variables: dict[str, str] = {}
        self._names: dict[int, str] = {}

    def name(self, constant: object) -> str:
        if id(constant) not in self._names:
            self._names[id(constant)] = self._code.name(constant)
        return self._names[id(constant)]

    def bind(self, expression: str, label: str) -> str:
        """A variable that has the expression's value."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"s{len(self._variables)}"
            self._lines[f"{self._variables[expression]} = {expression}"] = label
        return self._variables[expression]

    def unpack(self, expression: str, count: int, label: str) -> list[str]:
        """Variables for the items of an iterable, which must have that many."""
        names = [f"s{len(self._lines)}_{number}" for number in range(count)]
        self._lines[f"[{', '.join(names)}] = {expression}"] = label
        return names

    def fail_if(self, condition: str, label: str) -> None:
        self._lines.setdefault(f"if {condition}: raise LookupError", label)

    def has_type(self, expression: str, kind: type, label: str) -> str:
        variable = self.bind(expression, label)
        self.fail_if(f"type({variable}) is not {self.name(kind)}", label)
        return variable

    def equals(self, expression: str, constant: object, label: str) -> None:
        name = self.name(constant)
        slowly = f"{self.name(differs)}(found, {name})"
        self.fail_if(f"(found := {expression}) is not {name} and {slowly}", label)

    def is_same(self, expression: str, thing: object, label: str, *, weakly: bool = False) -> None:
        if weakly and type(thing).__weakrefoffset__:
            gone = f"(found := {expression}) is None"  # Which a dead reference equals.
            self.fail_if(f"{gone} or found is not {self.name(weakref.ref(thing))}()", label)
        else:
            self.fail_if(f"{expression} is not {self.name(thing)}", label)

    def finish(self, returned: Sequence[str]) -> Guard:
        self._lines[f"return [{', '.join(returned)}]"] = "a tensor"
        for line in self._lines:
            self._code.add(line)
        return Guard(self._code.function(), [*self._lines], [*self._lines.values()])
