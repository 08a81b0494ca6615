"""Keeps `accelerate` from changing what other models share with this one."""

import copy
import gc
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

CHOICE = "_attn_implementation_internal"


class Outside(NamedTuple):
    """What holds a model, or pieces of it."""

    wrappers: list[PreTrainedModel]  # Which hold all of it, and may make its masks.
    shared: set[int]  # The ids of its modules and parameters that anything else holds.


def survey(model: nn.Module) -> Outside:
    if (found := _survey(model)).shared:  # Perhaps only with garbage.
        del found
        gc.collect()
        return _survey(model)
    return found


def _survey(model: nn.Module) -> Outside:
    """A module does not know its parents, so the collector is asked for all that exist."""
    own = {id(each) for each in (*model.modules(), *model.parameters())}
    kinds, found = _subclasses(nn.Module), Outside([], set())
    for other in [each for each in gc.get_objects() if type(each) in kinds]:
        if id(other) in own or "_modules" not in vars(other):
            continue
        tables = (table for table in (other._modules, other._parameters) if isinstance(table, dict))
        held = [each for table in tables for each in table.values() if id(each) in own]
        if (held or isinstance(other, PreTrainedModel)) and model in other.modules():
            found.wrappers.extend([other] * isinstance(other, PreTrainedModel))
            continue
        for each in held:
            inner = (*each.modules(), *each.parameters()) if type(each) in kinds else (each,)
            found.shared.update(map(id, inner))
    return found


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


class _View:
    """A config that has the attributes of another, in one dict, but its own choice of attention.

    What is its own lies in a class that no other view has. `torch.compile` would not see a slot.
    """

    _own: dict[str, Any]
    _viewed: PreTrainedConfig

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        own = type(self)._own
        return own[name] if name in own else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own:
            self._own[name] = value
        if name != CHOICE:
            super().__setattr__(name, value)

    def __copy__(self) -> Any:
        return copy.copy(self._viewed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_view, (self._viewed, self._own)


def _new_view(config: Any, own: dict[str, Any]) -> Any:
    kind = config.__class__
    body = {"_own": dict(own), "_viewed": config, "__class__": kind, "__module__": kind.__module__}
    view: Any = object.__new__(type(kind.__name__, (_View, kind), body))
    object.__setattr__(view, "__dict__", vars(config))
    return view


def viewed(config: Any) -> Any:
    """The config as other models see it."""
    return getattr(type(config), "_viewed", config)


def choose_attention(modules: list[Any], configs: set[int], name: str) -> None:
    """Give the modules views of their configs, in which those with these ids choose `name`."""
    views: dict[int, Any] = {}

    def view(config: Any) -> Any:
        if not isinstance(config, PreTrainedConfig):
            return config
        if id(config) not in views:
            own = {key: view(getattr(config, key, None)) for key in config.sub_configs}
            own[CHOICE] = name if id(config) in configs else config._attn_implementation
            views[id(config)] = _new_view(viewed(config), own)
        return views[id(config)]

    before = [dict(vars(module)) for module in modules]  # Alive, so that their ids stay theirs.
    for module, attributes in zip(modules, before, strict=True):
        vars(module).update({key: view(value) for key, value in attributes.items()})
