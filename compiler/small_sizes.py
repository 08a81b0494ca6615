"""Finds the dynamic sizes for which a trace does not hold at 0 or 1.

torch traces a dynamic size as if it were at least 2. So `x[1]` or `x[:2]` would reach beyond a
shorter argument, and `if x.shape[0] == 1` would take the wrong branch. Such calls are refused.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernmill.compiler.trace import Trace
from kernmill.runtime.manifest import Check

_LARGE = 1009
_SLICING = {"select", "slice", "narrow", "split", "split_with_sizes", "chunk", "unfold", "diagonal"}

Sizes = Mapping[Any, int]  # By torch's symbol.


def checks(trace: Trace, names: Mapping[Any, str]) -> Iterator[Check]:
    """`names` gives the user's name for each of torch's symbols."""
    nodes = trace.program.graph_module.graph.nodes
    slices = [n for n in nodes if getattr(n.target, "_opname", "") in _SLICING]
    large = dict.fromkeys(names, _LARGE)
    tests: list[tuple[str, Callable[[Sizes], bool]]] = [
        *(("slices", partial(_slice_holds, node)) for node in slices),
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


def _slice_holds(node: Node, sizes: Sizes) -> bool:
    """Whether torch, given real sizes, finds the shapes that it traced."""

    def real(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return int(value.node.expr.xreplace(sizes))
        if isinstance(value, Tensor):
            return torch.empty([real(size) for size in value.shape], device="meta")
        return [real(item) for item in value] if isinstance(value, list | tuple) else value

    def shapes(value: Any) -> list[torch.Size]:
        return [value.shape] if isinstance(value, Tensor) else [part.shape for part in value]

    slicer: Any = node.target
    try:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: real(n.meta["val"]))
        return shapes(slicer(*args, **kwargs)) == shapes(real(node.meta["val"]))
    except (IndexError, RuntimeError):
        return False
