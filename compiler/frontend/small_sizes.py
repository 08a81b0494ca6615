"""Finds the dynamic sizes for which a trace does not hold at 0 or 1.

torch traces a dynamic size as if it were at least 2. So `x[1]` or `x[:2]` would reach beyond a
shorter argument, `x.squeeze(0)` would keep its axis, and `if x.shape[0] == 1` would take the wrong
branch. Such calls are refused.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map

from kernmill.compiler.frontend.trace import Trace
from kernmill.runtime.artifact.manifest import Check

_LARGE = 1009
_SYMBOLIC = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}

Sizes = Mapping[Any, int]  # By torch's symbol.


def checks(trace: Trace, names: Mapping[Any, str]) -> Iterator[Check]:
    """`names` gives the user's name for each of torch's symbols."""
    nodes = filter(_may_differ, trace.program.graph_module.graph.nodes if names else ())
    large = dict.fromkeys(names, _LARGE)
    tests: list[tuple[str, Callable[[Sizes], bool]]] = [
        *((f"applies {_name(node)} to", partial(_op_holds, node)) for node in nodes),
        *(("branches on", partial(_branch_holds, branch, large)) for branch in trace.branches),
    ]
    for name in dict.fromkeys(names.values()):
        for small in (1, 0):
            sizes = large | {symbol: small for symbol in names if names[symbol] == name}
            if verb := next((verb for verb, holds in tests if not holds(sizes)), None):
                message = f"expected {name} of at least {{}}, as the function {verb} it, got {{}}"
                yield Check(("max", name, small + 1), name, message)
                break


def _branch_holds(condition: Any, large: Sizes, sizes: Sizes) -> bool:
    return condition.xreplace(sizes) == condition.xreplace(large)


def _name(node: Node) -> str:
    target: Any = node.target
    return getattr(target, "_opname", None) or target.__name__


def _may_differ(node: Node) -> bool:
    """kernmill's ops hold for every size, and so do torch's elementwise ones."""
    if node.op != "call_function" or getattr(node.target, "namespace", "aten") != "aten":
        return False
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.meta.get("val") is None:
        return False
    # Not those that have no example: they stand for an op's scalars.
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return has_free_symbols(values) and not has_free_unbacked_symbols(values)


def _op_holds(node: Node, sizes: Sizes) -> bool:
    """Whether torch, given real sizes, finds the shapes and numbers that it traced."""

    def real(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty([*map(real, value.shape)], dtype=value.dtype, device="meta")
        if isinstance(value, torch.device):
            return torch.device("meta")
        if kind := _SYMBOLIC.get(type(value)):
            return kind(value.node.expr.xreplace(sizes))
        return value

    def shapes(results: Any) -> list[Any]:
        return [getattr(result, "shape", result) for result in tree_leaves(results)]

    function: Any = node.target
    traced = None
    try:
        traced = tree_map(real, node.meta["val"])
        arguments = torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        args, kwargs = tree_map(real, arguments)
        return shapes(function(*args, **kwargs)) == shapes(traced)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        # torch refuses `x.view(0, -1)`, but the empty result that was traced can do no harm.
        return isinstance(traced, Tensor) and traced.numel() == 0
