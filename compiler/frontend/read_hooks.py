"""Takes the nodes of attention's hooks out of a trace: see hooks.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kernmill.compiler.frontend.hooks import PLACEHOLDER, line_of
from kernmill.compiler.frontend.nodes import PLACEMENT, admit, by_name, schema_of
from kernmill.compiler.graph import Ref, Region
from kernmill.compiler.specs import OPS
from kernmill.errors import UnsupportedError


class Hooks:
    """The nodes so far that belong to a hook. A placeholder's name is an input of its region."""

    def __init__(self) -> None:
        self._nodes: set[Node] = set()

    def take(self, node: Node) -> bool:
        """Whether the next node is one of them."""
        if node.target is not PLACEHOLDER:
            inside = [source for source in node.all_input_nodes if source in self._nodes]
            if not inside or set(inside) <= set(_results_taken_by(node)):
                return False
            if getattr(node.target, "namespace", None) != "aten" or schema_of(node).is_mutable:
                raise UnsupportedError(f"a hook cannot use {node.target}{line_of(node)}")
            try:
                admit(node)
            except UnsupportedError as why:
                raise UnsupportedError(f"{why}{line_of(node)}") from None
        self._nodes.add(node)
        return True

    def region(self, result: Node, operand: Callable[[Node], Any]) -> Region:
        """Its last value is the hook's result. `operand` gives what the kernel gets for a node.

        Its `origins` are lines of the user's code.
        """
        region, refs = Region(), dict[Node, Ref]()

        def value(node: Node) -> Any:
            if node not in self._nodes:
                given = operand(node)
                return given if isinstance(given, int) else region.input(given)
            if node.target is PLACEHOLDER:
                return region.input(node.args[1])
            if node not in refs:
                kwargs = {key: v for key, v in node.kwargs.items() if key not in PLACEMENT}
                args, kwargs = torch.fx.map_arg((node.args, kwargs), value)
                refs[node] = region.add(node.target, *args, **kwargs)
                region.origins[refs[node]] = line_of(node)
            return refs[node]

        region.add(torch.ops.aten.clone.default, value(result))
        return region


def _results_taken_by(node: Node) -> list[Node]:
    if getattr(node.target, "namespace", None) != "kernmill":
        return []
    return [by_name(node).get(name) for name in OPS[node.target._opname].hooks]  # type: ignore[misc, union-attr]
