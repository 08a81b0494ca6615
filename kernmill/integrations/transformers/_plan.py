"""A module's compiled part, which is made anew whenever the module changes."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from kernmill.errors import SlowPathWarning, UnsupportedError
from kernmill.integrations.transformers import _describe
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._attention import is_served
from kernmill.integrations.transformers._watch import Watch

_REFUSED: set[Any] = set()


@dataclass(slots=True)
class Bound:
    """A compiled part with the module's present weights, for one call."""

    caller: Callable[[Any], Tensor]
    leaves: list[Any]
    cache_shape: tuple[int, int] = 0, 0  # A layer's count of cached heads, and their size.

    def __call__(self, *args: Any) -> Tensor:
        return self.caller((*self.leaves, *args))

    def attempt(self, module: nn.Module, *args: Any) -> Tensor | None:
        """For a model's own code. None if the compiler has refused it, which is said once."""
        try:
            return None if self.caller in _REFUSED else self.caller((*self.leaves, *args))
        except UnsupportedError as why:
            _REFUSED.add(self.caller)
            said = f"the submodules of {type(module).__name__} run one by one, since {why}"
            warnings.warn(said, SlowPathWarning, stacklevel=2)
            return None

    def cast(self, dtype: torch.dtype) -> "Bound":
        return Bound(self.caller, cast(dtype, *self.leaves))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]


def cast(dtype: torch.dtype, *values: Any) -> list[Any]:
    return [each.to(dtype) if isinstance(each, Tensor) else each for each in values]


class _Plan:
    """Knows where the weights lie, and does not hold them."""

    def __init__(self, module: nn.Module) -> None:
        self.watch, self._caller, self.cache_shape = Watch(module), None, (0, 0)
        with suppress(_describe.Unsuited):
            part = _describe.describe(module)
            is_own = isinstance(part, parts.Layer | parts.Mlp)
            if is_own and any(each.training for each in module.modules()):
                return  # Dropout and noise do not compile.
            if isinstance(part, parts.Layer):
                if not is_served(module.self_attn):
                    return
                self.cache_shape = _describe.cache_shape(module, part)
            if isinstance(part, parts.Experts) and part.activation is None:
                return
            caller, leaves = parts.COMPILED[type(part)].caller_for(part)
            self._transposed = [n for n, leaf in enumerate(leaves) if hasattr(leaf, "transposes")]
            leaves = [getattr(leaf, "transposes", leaf) for leaf in leaves]
            self._floats = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, float)}
            dicts = enumerate([*self.watch.dicts, self._floats])
            places = {id(v): (n, key) for n, table in dicts for key, v in table.items()}
            if all(id(leaf) in places for leaf in leaves):
                self._dicts, self._keys = zip(*(places[id(leaf)] for leaf in leaves), strict=True)
                self._caller = caller

    def bind(self) -> Bound | None:
        if self._caller is None:
            return None
        dicts = map([*self.watch.dicts, self._floats].__getitem__, self._dicts)
        leaves: list[Any] = [*map(getitem, dicts, self._keys)]
        for n in self._transposed:
            leaves[n] = leaves[n].mT
        return Bound(self._caller, leaves, self.cache_shape)


class Planner:
    """An attribute of an accelerated module. Unlike a new attribute, a new plan changes no dict."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, ()

    def __call__(self, module: nn.Module) -> Bound | None:
        """None if the module, as it is now, has no part."""
        if (plan := self._plan) is None or not plan.watch.holds(module):
            plan = self._plan = _Plan(module)
        return plan.bind()
