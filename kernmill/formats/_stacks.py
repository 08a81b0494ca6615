"""Experts that are stored as one tensor, [E, N, K] or [E, K, N]. The model's sizes say which."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from kernmill.errors import ArgumentError
from kernmill.formats._recipe import Layer, Listed, Recipe

_MATRICES = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


def stacks(stored: Mapping[str, Listed]) -> Iterator[Layer]:
    for name, each in stored.items():
        if len(each.shape) == 3 and name.rpartition(".")[2] in _MATRICES:
            yield Layer(name, stored, is_stack=True)


def oriented(recipe: Recipe, stack: Layer, config: dict[str, Any]) -> Recipe:
    """Where a matrix is square, the others of its experts tell."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    hidden = text.get("hidden_size")
    inner = text.get("moe_intermediate_size") or text.get("intermediate_size")
    if type(hidden) is not int or type(inner) is not int:
        raise ArgumentError("expected hidden_size and moe_intermediate_size in config.json")
    shapes = (2 * inner, hidden), (inner, hidden), (inner, hidden), (hidden, inner)
    transposed = {False, True}
    for matrix, (n, k) in zip(_MATRICES, shapes, strict=True):
        if each := stack.stored.get(f"{stack.name.rpartition('.')[0]}.{matrix}"):
            due = [n, k // 2 if each.dtype == "U8" else k]
            transposed &= {t for t in (False, True) if each.shape[1:] == (due[::-1] if t else due)}
    if len(transposed) != 1:
        raise ArgumentError(
            f"its shape, {stack.stored[stack.name].shape}, does not say which axis is K, with"
            f" config.json's hidden size of {hidden} and experts of {inner}"
        )
    return (
        recipe._replace(build=partial(_transposed, recipe.build)) if True in transposed else recipe
    )


def _transposed(build: Callable[..., Any], **tensors: Any) -> Any:
    return build(**{name: t.mT if t.ndim == 3 else t for name, t in tensors.items()})
