"""Reads the nodes of a trace, and refuses those that no later stage could serve."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from kernmill.errors import UnsupportedError
from kernmill.runtime.dtypes import DTYPES, short_name

PLACEMENT = ("device", "pin_memory", "layout", "non_blocking")
_NAMESPACES = ("aten", "prims", "kernmill")
_BIT_VIEWS = ("aten::_neg_view", "aten::_conj")  # They share memory, but not values.


def schema_of(node: Node) -> Any:
    """None unless the node is one of torch's ops."""
    return getattr(node.target, "_schema", None)


def tags_of(node: Node) -> Any:
    return getattr(node.target, "tags", ())


def by_name(node: Node) -> dict[str, Any]:
    names = (argument.name for argument in schema_of(node).arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def admit(node: Node) -> None:
    if reason := _obstacle(node):
        raise UnsupportedError(f"a compiled function cannot use {node.target}: {reason}")


def _obstacle(node: Node) -> str | None:
    value, name = node.meta.get("val"), getattr(schema_of(node), "name", None)
    if name and (name.partition("::")[0] not in _NAMESPACES or name in _BIT_VIEWS):
        return "it is not among the ops that kernmill has proven"
    if _is_random(node):
        return "it draws random numbers"
    for result in value if isinstance(value, list | tuple) else [value]:
        if isinstance(result, list | tuple):
            return "it gives lists of tensors"
        if isinstance(result, Tensor) and (reason := _unfit(result)):
            return reason
    return None


def _unfit(result: Tensor) -> str | None:
    if result.layout != torch.strided:
        return "it gives a sparse tensor"
    if has_free_unbacked_symbols(result):
        return "the shape of its result depends on data"
    name = short_name(result.dtype)
    return None if name in DTYPES else f"it gives a tensor of dtype {name}"


def _is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in tags_of(node):
        return False
    args = {formal.name: formal.default_value for formal in schema_of(node).arguments}
    args |= by_name(node)
    return args.get("train") is not False and args.get("dropout_p") != 0
