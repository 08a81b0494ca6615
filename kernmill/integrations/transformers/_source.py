"""What a module's own code does, as far as its source shows. Flags and names do not tell."""

import ast
import builtins
import dis
import gc
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import transformers
from torch import nn
from torch._C._dynamo.guards import dict_version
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


def function_of(value: Any) -> Any:
    """None for what is no function. The `kernels` package holds some in modules, to swap them."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if inspect.isfunction(value) else None


class Reading(NamedTuple):
    """Of the code that a class may run in a step: its methods, and the functions that they call."""

    names: frozenset[str]  # Of attributes and globals, and its strings.
    digest: str
    flaw: str | None  # Why it cannot be compiled once for all such modules.


def reading(kind: type) -> Reading:
    bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    scopes = (vars(sys.modules.get(base.__module__, builtins)) for base in bases)
    return _reading((*bases,), sum(map(dict_version, (*scopes, *map(class_dict, bases)))))


def class_dict(kind: type) -> dict[str, Any]:
    """The dict behind `vars(kind)`, which has a version."""
    return gc.get_referents(vars(kind))[0]


@lru_cache(maxsize=256)
def _reading(bases: tuple[type, ...], version: int) -> Reading:
    methods = [(name, each) for base in bases for name, each in vars(base).items()]
    names, files, flaw = {"forward"}, {transformers.__version__}, None
    waiting, seen = [each for name, each in methods if name == "forward"], set()
    while waiting:
        value = waiting.pop()
        function = function_of(getattr(value, "fget", getattr(value, "__func__", value)))
        if function is None or function in seen:
            continue
        seen.add(function)
        if is_patched(function):
            flaw = f"{function.__qualname__} is not the library's own"
            continue
        own = inspect.unwrap(function)
        names |= (used := set(_names(own.__code__)))
        waiting += [each for name, each in methods if name in used]
        if own.__module__.startswith("transformers.models"):
            waiting += map(own.__globals__.get, used)
            files.add(_digest(own.__code__.co_filename))
            if any(step.opname == "STORE_ATTR" for step in dis.get_instructions(own)):
                flaw = f"{own.__qualname__} assigns an attribute"
    digest = hashlib.sha256(" ".join(sorted(files)).encode()).hexdigest()[:16]
    return Reading(frozenset(names), digest, flaw)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


@cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
