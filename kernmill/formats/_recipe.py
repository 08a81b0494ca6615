"""What a quantization config says, and how that makes a layer's tensors a `Weight`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

from kernmill.errors import ArgumentError, UnsupportedError

_REQUIRED: Any = object()
_LITERAL = re.compile(r"\^?((?:\w|\\\.)+)\$")  # A regular expression that matches one name.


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

    def spelling(self, *synonyms: str) -> str:
        """The one of these keys that the table has, or else the first. Several must agree."""
        given = [key for key in synonyms if self.values.get(key) is not None]
        if len({str(self.values[key]).lower() for key in given}) > 1:
            listed = " and ".join(f"{key} = {self.values[key]!r}" for key in given)
            raise ArgumentError(f"{self.name}: expected one value, got {listed}")
        return (given or synonyms)[0]

    def updated(self, own: "Settings | None") -> "Settings":
        """With a layer's own values."""
        return Settings(self.name, self.values | own.values) if own else self

    def without(self, keys: Collection[str]) -> "Settings":
        """In its tables too."""
        if not keys:
            return self
        kept = {
            key: Settings(key, value).without(keys).values if isinstance(value, dict) else value
            for key, value in self.values.items()
            if key not in keys
        }
        return Settings(self.name, kept)


class Patterns:
    """Regular expressions for layers, with their settings. A config may list every layer."""

    def __init__(self, rules: Iterable[tuple[str, Settings]]) -> None:
        self._settings: list[Settings] = []
        self._names: dict[str, int] = {}
        self._others: dict[int, re.Pattern[str]] = {}
        for rank, (pattern, settings) in enumerate(rules):
            self._settings.append(settings)
            if literal := _LITERAL.fullmatch(pattern):
                self._names.setdefault(literal[1].replace("\\", ""), rank)
                continue
            try:
                self._others[rank] = re.compile(pattern)
            except re.error as why:
                raise ArgumentError(
                    f"{settings.name}: {pattern!r} is no regular expression: {why}"
                ) from None

    def first_match(self, layer: str) -> Settings | None:
        matching = (rank for rank, pattern in self._others.items() if pattern.match(layer))
        ranks = {self._names.get(layer), next(matching, None)}
        first = min((rank for rank in ranks if rank is not None), default=None)
        return None if first is None else self._settings[first]


class Recipe(NamedTuple):
    build: Callable[..., Any]  # Gives a Weight, or a tensor if no encoding holds it.
    tensors: dict[str, str]  # Its arguments, and their names in the checkpoint.
    act_quant: str | None = None


class Listed(Protocol):
    """What a file's header says of a tensor."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...


class Layer(NamedTuple):
    """A module, or a stack of experts: a parameter whose name its scales extend."""

    name: str
    stored: Mapping[str, Listed]  # All of the checkpoint's tensors.
    is_stack: bool = False

    def path(self, tensor: str) -> str:
        """The checkpoint's name for one of its tensors."""
        if not self.is_stack:
            return f"{self.name}.{tensor}"
        if tensor == "weight":
            return self.name
        short = f"{self.name}_{tensor.removeprefix('weight_')}"
        return short if short in self.stored else f"{self.name}_{tensor}"

    def has(self, tensor: str) -> bool:
        return self.path(tensor) in self.stored

    def dtype(self, tensor: str) -> str | None:
        return self.stored[self.path(tensor)].dtype if self.has(tensor) else None

    def recipe(
        self,
        build: Callable[..., Any],
        *tensors: str,
        act_quant: str | None = None,
        **options: Any,
    ) -> Recipe:
        """A tensor is named as its argument is, or else is given as "argument=name"."""
        pairs = (tensor.split("=") for tensor in tensors)
        names = {pair[0]: self.path(pair[-1]) for pair in pairs}
        return Recipe(partial(build, **options), names, act_quant)


Recipes = Callable[[Layer], Recipe]
