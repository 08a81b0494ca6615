"""Runs a model's own code on the meta device, to see that it can be one function."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernmill import _cache
from kernmill._jit.arguments import join, split
from kernmill.integrations.transformers import _parts as parts
from kernmill.runtime.weight import Weight

_SEQS, _NEW = 2, 3
_OUTCOMES: dict[Hashable, tuple[int, int] | str] = {}


def dry_run(
    part: parts.Layer | parts.Mlp, width: int, dtype: torch.dtype, head_size: int = 0
) -> tuple[int, int] | str:
    """The count and the size of the heads that a layer caches, or else why it fails."""
    leaves: list[Any] = []
    structure = split(part, leaves)
    if (key := (structure, dtype, *map(_type_of, leaves))) not in _OUTCOMES:
        twin = join(structure, map(_on_meta, leaves))
        x = torch.empty(_SEQS, _NEW, width, dtype=dtype, device="meta")
        # Some models have an angle for each rotary pair, and most have it twice.
        tries = (partial(_attempt, twin, x, angles) for angles in (head_size, head_size // 2))
        outcomes = [_cache.on_meta(lambda target: None, each) for each in tries]
        _OUTCOMES[key] = min(outcomes, key=lambda outcome: isinstance(outcome, str))
    return _OUTCOMES[key]


def _type_of(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else getattr(leaf, "_type", None)


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Weight):
        return Weight(leaf._type, leaf.layout, [*map(_on_meta, leaf.buffers)])
    return torch.empty_like(leaf, device="meta") if isinstance(leaf, Tensor) else leaf


def _attempt(part: parts.Layer | parts.Mlp, x: Tensor, angles: int) -> tuple[int, int] | str:
    try:
        with torch.no_grad():
            if isinstance(part, parts.Mlp):
                return (0, 0) if isinstance(part(None, x), Tensor) else "it gives no tensor"
            cos, step = x.new_empty(_SEQS, _NEW, angles), _Step()
            is_whole = part.run(x, cos, cos, step).shape == x.shape and step.real.has_attended
            return step.heads if is_whole else "it does not attend"
    except Exception as why:  # Whatever its code raises on a stand-in.
        return f"{type(why).__name__}: {why}".partition("\n")[0]


class _Step:
    """Makes its cache once it sees the keys."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
        self.heads = key.shape[1], key.shape[3]
        keys, values = key.new_empty(2, _SEQS * _NEW, 1, *self.heads)
        indices = partial(key.new_empty, dtype=torch.int32)
        sequences = indices(_SEQS, _NEW), indices(_SEQS), indices(_SEQS + 1)
        self.real = parts.Step(keys, values, indices(_SEQS, _NEW), sequences, None)
        return self.real.update(key, value)

    def attend(self, *args: Any) -> Tensor:
        return self.real.attend(*args)
