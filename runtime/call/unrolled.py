"""Functions of a list of values that are written out line by line, for the paths of every call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any


class Unrolled:
    """The body of such a function, in which the values are v0, v1 and so on."""

    def __init__(self, count: int) -> None:
        self._lines = [f"[{', '.join(f'v{index}' for index in range(count))}] = values"]
        self._names: dict[str, Any] = {}

    def name(self, thing: object) -> str:
        """What the lines may call an object."""
        self._names[name := f"f{len(self._names)}"] = thing
        return name

    def add(self, line: str) -> None:
        self._lines.append(line)

    def function(self) -> Callable[[Sequence[Any]], Any]:
        exec(_compiled("\n    ".join(["def call(values):", *self._lines])), self._names)
        return self._names.pop("call")


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<kernmill call>", "exec")
