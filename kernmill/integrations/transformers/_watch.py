"""Tells when a module has changed, and keeps nothing in it alive."""

import sys
import weakref
from operator import attrgetter, call
from typing import Any

from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from kernmill.integrations.transformers._describe import GLOBAL_HOOKS, stock_class
from kernmill.integrations.transformers._source import class_dict

_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_FORWARD = attrgetter("forward")


class Watch:
    """Over the attributes, weights, hooks, classes and configs of a module and all inside it.

    Those lie in dicts, and a dict's version grows with every write.
    """

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self._types, self._classes = [*map(type, modules)], [*{*map(stock_class, modules)}]
        self._forwards = [*map(_FORWARD, self._classes)]
        self._hooks_made, self._hooks = RemovableHandle.next_id, _count_hooks(modules)

        attributes = [*map(vars, modules)]
        # Of the empty tables only those of hooks can come to matter, and torch counts hooks.
        tables = [own[name] for own in attributes for name in _TABLES if own[name]]
        # A library that offloads weights puts a mapping of its own in a table's place.
        tables += [v for each in tables if not isinstance(each, dict) for v in vars(each).values()]
        values = (value for own in attributes for value in own.values())
        scopes: dict[int, Any] = {id(v): v for v in values if isinstance(v, PreTrainedConfig)}
        scopes |= {id(s): s for kind in self._classes if (s := sys.modules.get(kind.__module__))}
        everything = *attributes, *tables, *GLOBAL_HOOKS, *map(vars, scopes.values())
        everything += (*map(class_dict, self._classes),)
        self.dicts = dicts = [each for each in everything if isinstance(each, dict)]
        self._versions = sum(map(dict_version, dicts))
        self._modules = [weakref.ref(each, lambda _: dicts.clear()) for each in modules]

    def holds(self, module: nn.Module) -> bool:
        """Whether this is the module that is watched, and nothing has changed."""
        if sum(map(dict_version, self.dicts)) != self._versions:
            return False
        modules: list[Any] = [*map(call, self._modules)]
        if modules[0] is not module or [*map(type, modules)] != self._types:
            return False
        if (made := RemovableHandle.next_id) != self._hooks_made:
            if _count_hooks(modules) != self._hooks:
                return False
            self._hooks_made = made
        return [*map(_FORWARD, self._classes)] == self._forwards


def _count_hooks(modules: list[nn.Module]) -> int:
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in modules)
