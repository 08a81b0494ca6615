"""What a quantization config says, and how that makes a layer's tensors a `Weight`."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.weight import Weight

_REQUIRED: Any = object()


class Settings:
    """A table of a config. A value that is absent or null is its default, if it has one."""

    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ArgumentError(f"{name}: expected a table, got {values!r}")
        self.name, self.values = name, values

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if (value := self.values.get(key)) is None and default is not _REQUIRED:
            return default
        if type(value) is not kind:
            raise ArgumentError(f"{self.name}.{key}: expected {kind.__name__}, got {value!r}")
        return value

    def choice(self, key: str, *known: Any, default: Any = None) -> Any:
        """Strings match in any case."""
        value = default if self.values.get(key) is None else self.values[key]
        if (found := value.lower() if isinstance(value, str) else value) not in known:
            listed = " or ".join(map(repr, known))
            raise UnsupportedError(f"{self.name}.{key}: expected {listed}, got {value!r}")
        return found

    def table(self, key: str) -> "Settings | None":
        return Settings(f"{self.name}.{key}", self.values[key]) if self.values.get(key) else None

    def matches(self, pattern: str, layer: str) -> bool:
        try:
            return bool(re.match(pattern, layer))
        except re.error as why:
            raise ArgumentError(
                f"{self.name}: {pattern!r} is no regular expression: {why}"
            ) from None


class Recipe(NamedTuple):
    build: Callable[..., Weight]
    tensors: dict[str, str]  # Its arguments, and their names in the checkpoint.
    act_quant: str | None = None


class Layer(NamedTuple):
    name: str
    stored: Collection[str]  # The names of the checkpoint's tensors.

    def has(self, tensor: str) -> bool:
        return f"{self.name}.{tensor}" in self.stored

    def recipe(
        self,
        build: Callable[..., Weight],
        *tensors: str,
        act_quant: str | None = None,
        **options: Any,
    ) -> Recipe:
        """A tensor is named as its argument is, or else is given as "argument=name"."""
        pairs = (tensor.split("=") for tensor in tensors)
        names = {pair[0]: f"{self.name}.{pair[-1]}" for pair in pairs}
        return Recipe(partial(build, **options), names, act_quant)
