"""What a module's own code does, as far as its source shows. Flags and names do not tell."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

_LIBRARIES = ("torch", "transformers", "kernels")


class AttentionCall(NamedTuple):
    """How a module calls transformers' attention interface."""

    keywords: frozenset[str]
    alters_mask: bool
    eager: Callable[..., Any] | None


@cache
def _tree(function: Any) -> ast.Module:
    try:
        return ast.parse("if 1:\n" + textwrap.indent(inspect.getsource(function), " "))
    except (OSError, SyntaxError):  # It has no file, or is a lambda in a longer statement.
        return ast.parse("")


@cache
def _methods(kind: type) -> list[tuple[Any, ast.Module]]:
    """Those that may run in a step, each with its syntax tree."""
    found = []
    for base in kind.__mro__:
        if issubclass(base, nn.Module) and base not in (*PreTrainedModel.__mro__, nn.Embedding):
            for name, method in vars(base).items():
                if inspect.isfunction(method) and "init" not in name.split("_"):
                    found.append((method := inspect.unwrap(method), _tree(method)))
    return found


@cache
def attention_call(kind: type) -> AttentionCall | None:
    for method, tree in _methods(kind):
        nodes = list(ast.walk(tree))
        lookups = dict(_lookups(nodes))
        calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) in lookups]
        if calls:
            keywords = [each for call in calls for each in call.keywords if each.arg]
            masks = [each.value for each in keywords if each.arg == "attention_mask"]
            masks += [mask for call in calls for mask in call.args[4:5]]
            return AttentionCall(
                frozenset(str(each.arg) for each in keywords),
                any(_is_computed(mask, nodes) for mask in masks),
                method.__globals__.get(lookups[ast.unparse(calls[0].func)]),
            )
    return None


def _lookups(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """The variables that get a function from the interface, each with the eager one's name."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value and ast.unparse(value).startswith("ALL_ATTENTION_FUNCTIONS"):
                    yield name, ast.unparse(getattr(value, "args", [value])[-1])


def _is_computed(value: ast.expr, nodes: list[ast.AST]) -> bool:
    """Whether it is anything but a constant, or an argument as the method got it."""
    if not isinstance(value, ast.Name):
        return not isinstance(value, ast.Constant)
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    return any(
        value.id in _words(each.targets[0]) and not isinstance(each.value, ast.Name)
        for each in assignments
    )


def joins_masks(module: Any) -> bool:
    """Whether it makes one mask of several."""
    nodes = (node for _, tree in _methods(module.__class__) for node in ast.walk(tree))
    calls = (n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "torch.cat")
    return any("attn_mask" in word for call in calls for word in _words(call))


def _words(node: ast.AST) -> Iterator[str]:
    """The names, keywords and strings in it."""
    for each in ast.walk(node):
        match each:
            case ast.Name(word) | ast.keyword(str(word)) | ast.Constant(str(word)):
                yield word


@cache
def weights_read(kind: type) -> set[str]:
    """The names of the submodules whose `weight` it reads itself, for more than its type."""
    trees = (tree for _, tree in _methods(kind))
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    typed = {node.value for node in nodes if node.attr in ("dtype", "device")}
    owners = (node.value for node in nodes if node.attr == "weight" and node not in typed)
    return {ast.unparse(owner).rpartition(".")[2].partition("[")[0] for owner in owners}


def is_patched(function: Any) -> bool:
    """Whether it, or any function that it wraps, is not the library's own."""
    scope = getattr(function, "__globals__", {"__name__": type(function).__module__})
    if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        return True
    return hasattr(function, "__wrapped__") and is_patched(function.__wrapped__)
