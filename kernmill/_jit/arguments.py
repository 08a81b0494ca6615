"""A call's arguments, taken apart into run-time values and a hashable structure."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch

from kernmill.runtime.call import arrays
from kernmill.runtime.weight import Weight

LEAF, OBJECT = "leaf", "object"
_CONSTANTS = type(None), int, str, bytes, Enum, torch.dtype, torch.device
_NONE: Iterator[Any] = iter(())
_LEAVES = torch.Tensor, Weight, float


def split(value: Any, leaves: list[Any], objects: list[Any] | None = None) -> Any:
    """Move the run-time values to `leaves`. What is left says how to put them back.

    Values that may change within go to `objects`. Without that list they count as constants.
    """
    if isinstance(value, _LEAVES):
        leaves.append(value)
        return LEAF
    kind = type(value)
    if isinstance(value, list | tuple):
        return kind, tuple([split(item, leaves, objects) for item in value])
    if kind is dict:
        return kind, tuple([(k, type(k), split(v, leaves, objects)) for k, v in value.items()])
    if not isinstance(value, _CONSTANTS):
        if arrays.family_of_type(kind):
            leaves.append(value)
            return LEAF
        if objects is not None:
            objects.append(value)
            return OBJECT
    return None, (kind, value)  # With its type, since True equals 1.


def join(structure: Any, leaves: Iterator[Any], objects: Iterator[Any] = _NONE) -> Any:
    if structure is LEAF or structure is OBJECT:
        return next(leaves if structure is LEAF else objects)
    kind, items = structure
    if kind is None:
        return items[1]
    if kind is dict:
        return {key: join(item, leaves, objects) for key, _, item in items}
    values = [join(item, leaves, objects) for item in items]
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def parts(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each part of a structure with its name, such as "layers[0].qkv"."""
    yield path, structure
    if structure is LEAF or structure is OBJECT:
        return
    kind, items = structure
    if hasattr(kind, "_fields"):
        for field, item in zip(kind._fields, items, strict=True):
            yield from parts(item, f"{path}.{field}")
    elif kind is not None:
        for key, *_, item in items if kind is dict else enumerate(items):
            yield from parts(item, f"{path}[{key!r}]")
