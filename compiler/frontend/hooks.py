"""Traces attention's `score_mod` and `mask_mod`.

A hook runs once, in the caller's trace, on placeholders without axes. The nodes that depend on
those are the hook. The others stay in the graph, so what it makes of captured tensors alone is
computed once a call.
"""

import inspect
import traceback
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from kernmill.errors import ArgumentError, UnsupportedError

_NAMES = "score", "seq", "head", "q_index", "kv_index"
_LINE = "kernmill_hook_line"

_LIBRARY = torch.library.Library("kernmill_hook", "DEF")
_LIBRARY.define("placeholder(Tensor like, str name) -> Tensor")


def _placeholder(like: Tensor, name: str) -> Tensor:
    return like.new_empty((), dtype=torch.float32 if name == "score" else torch.int32)


def _refuse(like: Tensor, name: str) -> NoReturn:
    raise UnsupportedError(
        'score_mod and mask_mod compile into the kernel: use torch.compile with backend="kernmill",'
        " or wrap the call in torch.compiler.disable"
    )


torch.library.register_fake("kernmill_hook::placeholder", _placeholder, lib=_LIBRARY)
_LIBRARY.impl("placeholder", _refuse, "CompositeExplicitAutograd")
PLACEHOLDER = torch.ops.kernmill_hook.placeholder.default


class _Indexing(TorchFunctionMode):
    """torch would ask an index without axes for its value. Each node also learns its line."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._apply(func, args, kwargs or {})
        with preserve_node_meta(), annotate({_LINE: _users_line()}):
            return self._apply(func, args, kwargs or {})

    def _apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(_picks_one(index) for index in indices):
                for index in indices:
                    is_tensor = isinstance(index, Tensor)
                    table = torch.ops.aten.index(table, [index]) if is_tensor else table[index]
                return table
        return func(*args, **kwargs)


def _users_line() -> str:
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "kernmill"):
            return f"{frame.f_code.co_filename}, line {number}"
    return ""


def line_of(node: Node) -> str:
    """Where a hook's node was written, as the end of a message."""
    line = node.meta.get("custom", {}).get(_LINE)
    return f" ({line})" if line else ""


def _picks_one(index: Any) -> bool:
    """Only such indices may be applied one after another."""
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int


def record(op: str, name: str, function: Any, like: Tensor) -> Tensor:
    """Runs a hook in the trace, and gives the tensor that stands for its result."""
    if not callable(function):
        raise ArgumentError(f"{op}: {name}: expected a function, got {type(function).__name__}")
    is_mask = name == "mask_mod"
    with _Indexing():
        result = function(*[PLACEHOLDER(like, each) for each in _NAMES[is_mask:]])
    if not isinstance(result, Tensor) or result.dim() or (result.dtype == torch.bool) != is_mask:
        raise ArgumentError(
            f"{op}: {name}: expected it to return one {'bool' if is_mask else 'number'}, as a"
            " tensor without axes"
        )
    return result if is_mask else result.float()
