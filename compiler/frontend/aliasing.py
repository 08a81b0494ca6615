"""Finds where the meaning of a function depends on its arguments' strides.

A trace takes every argument for contiguous. But whether `contiguous()` copies depends on strides,
and that shows as soon as either side is written or returned.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from kernmill.compiler.frontend.nodes import tags_of
from kernmill.compiler.frontend.views import memory
from kernmill.compiler.graph import Graph
from kernmill.errors import UnsupportedError

if TYPE_CHECKING:
    from kernmill.compiler.frontend.trace import Traced

aten = torch.ops.aten
_COMPACTS = (aten.contiguous, aten.ravel)
_RESHAPES = (aten.reshape, aten.reshape_as, aten.flatten)
_BY_STRIDES = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)
_KEEP_ORDER = (aten._to_copy, aten.cat, aten.flip, aten.gelu, aten.sort, aten.where)
_DROPOUTS = torch.dropout, torch.nn.functional.dropout
RELABELS = Tensor.squeeze_, Tensor.unsqueeze_, Tensor.t_, Tensor.transpose_


class Strides(TorchFunctionMode):
    """Sees what the tracer does not record. The arguments named in `strided` are not contiguous."""

    def __init__(self, arguments: Mapping[str, Tensor], strided: Container[str]) -> None:
        self._arguments = {id(tensor) for tensor in arguments.values()}
        self._names = {memory(tensor): name for name, tensor in arguments.items()}
        self._strided = {id(tensor) for name, tensor in arguments.items() if name in strided}
        self.asked: set[str] = set()  # The arguments whose strides the function has read.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RELABELS and id(args[0]) in self._arguments:
            raise UnsupportedError("a compiled function cannot reshape an argument in place")
        if func in _DROPOUTS and _drops_nothing(args, kwargs):  # The tracer would make a copy.
            return args[0] if args else kwargs["input"]
        if func is torch.cartesian_prod and len(args) == 1 and args[0].ndim == 1:
            return args[0]
        is_plain = len(args) == 1 and not kwargs
        if is_plain and id(args[0]) in self._strided:
            if func is Tensor.is_contiguous:
                return False
            if func in (Tensor.contiguous, Tensor.ravel, torch.ravel):
                return func(args[0].clone())
        result = func(*args, **kwargs)
        if func is Tensor.contiguous and result is args[0] and self._name(result):
            return aten.contiguous(aten.alias(result), **kwargs)
        is_unit = type(result) is int and result == 1  # As in `assert x.stride(-1) == 1`.
        is_query = func is Tensor.is_contiguous or (func is Tensor.stride and not is_unit)
        if is_query and (name := self._name(args[0])):
            self.asked.add(name)
        return result

    def _name(self, tensor: Tensor) -> str | None:
        with torch._C.DisableTorchFunction():
            return self._names.get(memory(tensor))


def _drops_nothing(args: Any, kwargs: Any) -> bool:
    given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
    is_active = given.get("train", given.get("training"))
    return isinstance(p := given["p"], int | float) and 0 <= p <= 1 and not (p and is_active)


def note_strides(
    graph: Graph, traced: "Traced", inputs: Iterable[str], read: Container[str]
) -> None:
    """Note the arguments that the graph is right for only if they are contiguous."""
    nodes = traced.graph_module.graph
    given = [node for node in nodes.find_nodes(op="placeholder") if node not in traced.constants]
    names = dict(zip(map(_memory, given), inputs, strict=True))
    returned = set(map(_memory, nodes.output_node().all_input_nodes))
    written: set[int | None] = set()  # By the nodes after this one.

    def require(name: str, refuse: bool) -> None:
        graph.contiguous.add(name)
        if refuse:  # A library cannot trace again.
            graph.flag(graph.arguments[name].storage, dense=True, pinned=True)

    for node in reversed(nodes.nodes):
        written.update(map(_memory, _writes(node)))
        op = getattr(node.target, "overloadpacket", None)
        if op not in (*_COMPACTS, *_RESHAPES, *_BY_STRIDES):
            continue
        source, result = _memory(node.args[0]), _memory(node)
        if source not in names:
            is_written = not written.isdisjoint((source, result))
            if op in _BY_STRIDES or (is_written and _has_other_uses(node)):
                graph.ordered.update(_laid_out_like(node.args[0], names))
            continue
        # A copy might be a view, were the axes in another order. Of the reshapes that are views,
        # `views.restate` finds those that other strides would make copies.
        may_differ = op in _COMPACTS if source == result else _is_permuted(node.args[0])
        if op in _BY_STRIDES or (may_differ and not written.isdisjoint((source, result))):
            require(names[source], refuse=True)
        elif may_differ and source == result and source in returned:
            require(names[source], refuse=False)
    for name in names.values():
        if name in read:
            require(name, refuse=False)


def _has_other_uses(view: Any) -> bool:
    """Whether the memory under a view is also reached without it."""
    node = view
    while len((node := node.args[0]).users) == 1:
        if not node.args or _memory(node.args[0]) != _memory(node):
            return False
    return True


def _laid_out_like(node: Any, names: Mapping[int | None, str]) -> Iterator[str]:
    """The arguments whose order of axes torch may have given a result."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        op = getattr(node.target, "overloadpacket", None)
        is_view = getattr(node.target, "is_view", False) and op not in _COMPACTS
        is_pointwise = torch.Tag.pointwise in tags_of(node)
        if _memory(node) in names:
            yield names[_memory(node)]
        elif is_view or is_pointwise or op in _KEEP_ORDER or str(op).endswith(("_like", "_")):
            pending += set(node.all_input_nodes) - seen
            seen.update(pending)


def _memory(node: Any) -> int | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return memory(value) if isinstance(value, Tensor) else None


def _writes(node: Node) -> Iterator[Node]:
    formals = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
    for formal in formals:
        is_written = formal.alias_info and formal.alias_info.is_write
        if is_written and isinstance(target := given.get(formal.name), Node):
            yield target


def _is_permuted(node: Any) -> bool:
    tensor = node.meta["val"]
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [_example(stride) for size, stride in axes if _example(size) != 1]
    return strides != sorted(strides, reverse=True)


def _example(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2
