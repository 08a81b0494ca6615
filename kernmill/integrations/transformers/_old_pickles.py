"""Opens the models that kernmill 0.1.0 pickled, and turns them into what `accelerate` makes now.

In such a pickle a module's `forward` is an object of a class of `_forward`, a `Quantized` has other
attributes, and the configs themselves choose kernmill for attention and for experts.
"""

from functools import cache
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kernmill.integrations.transformers import (
    _attention_plan,
    _describe,
    _forward,
    _model,
    _quantized,
    _sharing,
)
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._attention import NAME
from kernmill.integrations.transformers._report import Report

_ROWS_AT_ONCE = 4096
_PARTS = {
    _describe.linear: parts.Linear,
    _describe.norm: parts.RmsNorm,
    _describe.mlp: parts.Mlp,
    _describe.experts: parts.Experts,
    _describe.layer: parts.Layer,
}
# By their modules' ids. The unpickler keeps them alive for as long as it reads.
_FORWARDS: WeakValueDictionary[int, "_OldForward"] = WeakValueDictionary()
# By id, the configs that chose kernmill. The next model in the pickle may have the same ones.
_FOR_ATTENTION: WeakValueDictionary[int, Any] = WeakValueDictionary()
_FOR_EXPERTS: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _OldForward:
    """Is made while its module, and the model around that, are still empty."""

    def __init__(self, module: nn.Module) -> None:
        self._module, _FORWARDS[id(module)] = module, self
        _migrate_models_once_read()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OldForward, (self._module,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """If the module was pickled without its model, or something has wrapped its forward."""
        if not isinstance(self._module, _forward.Accelerated):
            _migrate(self._module)
        return type(self._module).forward(self._module, *args, **kwargs)


vars(_forward).update(dict.fromkeys(("Replacement", "Rows", "Layer"), _OldForward))


@cache
def _migrate_models_once_read() -> None:
    """The pickle calls nothing of kernmill's when a model is whole, but only its `__setstate__`."""
    stock = PreTrainedModel.__setstate__

    def set_state(model: Any, state: Any) -> None:
        stock(model, state)
        is_whole = all("_modules" in vars(module) for module in model.modules())
        if is_whole and any(id(module) in _FORWARDS for module in model.modules()):
            _migrate(model)

    PreTrainedModel.__setstate__ = set_state  # type: ignore[method-assign]


def _migrate(model: Any) -> None:
    """A backbone cannot tell that a model around it follows, which then does this again."""
    modules = dict(model.named_modules())
    _migrate_attention(model, [*modules.values()])
    for name, module in modules.items():
        if isinstance(module, _quantized.Quantized):
            _migrate_weight(module)
            module.dtype = next(model.parameters(), module).dtype
            _quantized.guard_loading(_attention_plan.lineage(model, name.rpartition(".")[0]))
        elif _ran_on_kernmill(module) and not isinstance(module, _forward.Accelerated):
            if isinstance(vars(module).get("forward"), _OldForward):
                del module.forward
            _forward.replace(module, _PARTS[_describe.describer(module)])
    if isinstance(model, PreTrainedModel):
        _migrate_head(model)
        _model.adopt(modules.values())


def _ran_on_kernmill(module: Any) -> bool:
    if _describe.describer(module) is not _describe.experts or _describe.takes_all_tokens(module):
        return id(module) in _FORWARDS
    config = _sharing.viewed(module.config)
    if config._experts_implementation == NAME:
        _FOR_EXPERTS[id(config)], config._experts_implementation_internal = config, "eager"
    return id(config) in _FOR_EXPERTS


def _migrate_attention(model: Any, modules: list[Any]) -> None:
    """The choice from before `accelerate` is lost, so transformers' default takes its place."""
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    default, chosen = "sdpa" if all(m._supports_sdpa for m in models) else "eager", set()
    for attributes in (vars(module) for module in modules):
        for key, held in attributes.items():
            if isinstance(held, PreTrainedConfig):
                attributes[key] = config = _sharing.viewed(held)
                if config._attn_implementation == NAME:
                    _FOR_ATTENTION[id(config)] = config
                    config._attn_implementation_internal = default
                if held._attn_implementation == NAME or id(held) in _FOR_ATTENTION:
                    chosen.add(id(config))
    if isinstance(model, PreTrainedModel):
        plan = _attention_plan.plan(model, _sharing.Outside([], set()), Report())
        plan._replace(configs=plan.configs & chosen).apply(modules)


def _migrate_weight(module: _quantized.Quantized) -> None:
    if held := vars(module).pop("held", None):
        value, act_quant = held["value"], vars(module).pop("act_quant")
        module.value, module.training = value, False
        module.rounding = _quantized.Rounding(value.format, value.group, act_quant)


def _migrate_head(model: Any) -> None:
    weight = getattr(model.get_output_embeddings(), "weight", None)
    if isinstance(weight, _quantized.Quantized):
        model.resize_token_embeddings = _quantized.refuse_to_resize
        if getattr(model.config, "tie_word_embeddings", False):
            source = model.get_input_embeddings().weight
            if _is_rounded_from(weight, source):
                weight.__class__ = _quantized.Tied
                cast(_quantized.Tied, weight).tie(source)


def _is_rounded_from(weight: _quantized.Quantized, source: Tensor) -> bool:
    """The pickle does not record a tie, and a config may claim one that the model lacks."""
    if source.shape != weight.shape or source.is_meta:
        return False
    if not 0 < torch.linalg.vector_norm(source, torch.inf) < torch.inf:
        return False  # From torch's old file format, tensors get their values only afterwards.
    both = weight.value, weight.rounding(source)
    slabs = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(source), _ROWS_AT_ONCE))
    return all(torch.equal(*(each[rows].dequantize() for each in both)) for rows in slabs)
