"""Quantized weights in a model of transformers."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

import kernmill as km
from kernmill import _cache, ops
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers._watched import stamp, watch
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.formats import FORMATS

_NARROW_GROUP = 32


class Rounding(NamedTuple):
    format: str
    group: int | None
    act_quant: str | None

    def __call__(self, weight: Tensor) -> Weight:
        return km.quantize(weight.detach(), self.format, group=self.group).to(weight.device)

    def __str__(self) -> str:
        groups = f" in groups of {self.group}" * bool(self.group)
        return self.format + groups + f", {self.act_quant} activations" * bool(self.act_quant)

    def for_head(self) -> "Rounding":
        """The logits suffer most from few bits, so the head keeps 8."""
        if FORMATS[self.format].element.bits >= 8:
            return self
        return Rounding("int8", None, "int8" if self.act_quant == "int8" else None)


def checked_rounding(
    format: str | None, group: int | None, act_quant: str | None
) -> Rounding | None:
    if format is None:
        if group is not None or act_quant is not None:
            raise ArgumentError("group and act_quant: expected None, since quantize is None")
        return None
    spec = FORMATS.get(format) if isinstance(format, str) else None
    if group is None and spec and not spec.group and spec.element.bits < 8:
        group = _NARROW_GROUP
    rounding, trial = Rounding(format, group, act_quant), torch.empty(64, 1024, device="meta")
    token = _cache.PRECOMPILING.set(())
    try:
        ops.linear(trial, rounding(trial), act_quant=act_quant)
    finally:
        _cache.PRECOMPILING.reset(token)
    return rounding


class Quantized(nn.Module):
    """Stands in the place of a quantized parameter, and moves with its model."""

    def __init__(self, weight: Tensor, rounding: Rounding) -> None:
        super().__init__()
        self.value, self.rounding, self.training = rounding(weight), rounding, False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def extra_repr(self) -> str:
        return repr(self.value)

    def _apply(self, fn: Any, recurse: bool = True) -> "Quantized":
        self.value = self.value.to(fn(torch.empty(0, device=self.value.device)).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise UnsupportedError(
            f"{prefix[:-1]} is quantized, so the model has no state dict: save it before accelerate"
        )


class Tied(Quantized):
    """The quantized copy of a parameter that an embedding goes on using."""

    def __init__(self, weight: Tensor, rounding: Rounding) -> None:
        super().__init__(weight, rounding)
        self.tie(weight)

    def tie(self, weight: Tensor) -> None:
        watch(weight)
        self._source = weight, stamp(weight)

    def follow(self) -> None:
        """Quantize it again if it has been written to."""
        weight, before = self._source
        if stamp(weight) != before:
            self.value = self.rounding(weight).to(self.value.device)
            self.tie(weight)


def guard_loading(modules: dict[str, nn.Module]) -> None:
    """Of the modules that lie around a quantized weight."""
    for module in modules.values():
        hooks = (getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values())
        if refuse_to_load not in hooks:
            module.register_load_state_dict_pre_hook(refuse_to_load)


def refuse_to_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of `load_state_dict`, which would skip quantized weights unless it is strict."""
    for name, inner in module.named_modules(prefix=prefix[:-1]):
        if isinstance(inner, Quantized) and name in state:
            raise UnsupportedError(f"{name} is quantized: load the weights before accelerate")


def refuse_to_resize(*args: Any, **kwargs: Any) -> NoReturn:
    """In place of `resize_token_embeddings`, which would fail half way."""
    raise UnsupportedError("the output head is quantized: resize the embeddings before accelerate")
