"""What runs in place of a module's `forward`.

A module is accelerated by giving it a subclass of its class. One that has changed so that it no
longer has a part runs its own code, and so calls its submodules, which are accelerated too.
"""

from functools import cache
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers import _attention, _describe, _plan, _recurrent, _room
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._attention import autocast_dtype
from kernmill.integrations.transformers._mask import Mask, mask_of
from kernmill.integrations.transformers._quantized import Quantized, Tied

if TYPE_CHECKING:
    _Module = nn.Linear
else:
    _Module = object


class Accelerated(_Module):
    stock_class: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kernmill = _plan.Planner()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, even a shallow one, makes plans of its own."""
        state = self.__getstate__() | {"_kernmill": _plan.Planner()}
        return _new, (type(self).__bases__,), state


@cache
def _subclass(bases: tuple[type, ...]) -> Any:
    stock = bases[-1]
    return type(stock.__name__, bases, {"stock_class": stock, "__module__": stock.__module__})


def _new(bases: tuple[type, ...]) -> Any:
    return object.__new__(_subclass(bases))


def replace(module: Any, part: type) -> None:
    is_dense = _describe.takes_all_tokens(module)
    adopt(module, DenseExperts if is_dense else _FORWARDS[part])


def adopt(module: Any, kind: type) -> None:
    module.__class__ = _subclass((kind, module.__class__))
    module._kernmill = _plan.Planner()


def _by_rows(run: Any, x: Tensor) -> Tensor:
    out = run(x.reshape(-1, x.shape[-1]) if x.stride(-1) == 1 else x.flatten(0, -2).contiguous())
    return out.view(*x.shape[:-1], out.shape[1])


class Linear(Accelerated):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (input,) = *args, *kwargs.values()
        if is_tracing():
            return self._traced(input)
        if isinstance(weight := self._modules.get("weight"), Tied):
            weight.follow()
        if (run := self._kernmill(self)) is None:
            return super().forward(input)
        if dtype := autocast_dtype(input):
            input, run = input.to(dtype), run.cast(dtype)
        return _by_rows(run, input)

    def _traced(self, x: Tensor) -> Tensor:
        """The tracer guards what this reads."""
        weight: Any = self.weight
        if isinstance(weight, Tied):
            weight.follow()
        try:
            part = _describe.linear(self)
        except _describe.Unsuited:
            return super().forward(x)
        if dtype := autocast_dtype(x):
            x, part = x.to(dtype), parts.Linear(*_plan.cast(dtype, *part))
        return _by_rows(part, x)


class Norm(Accelerated):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (x,) = *args, *kwargs.values()
        run = None if is_tracing() or autocast_dtype(x) else self._kernmill(self)
        if run is None or run.leaves[0].dtype != x.dtype:  # Each norm promotes in its own way.
            return super().forward(x)
        return _by_rows(run, x)


class Mlp(Accelerated):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (x,), out = (*args, *kwargs.values()), None
        is_plain = not is_tracing() and not autocast_dtype(x) and x.stride(-1) == 1
        if is_plain and x.ndim in (2, 3) and (run := self._kernmill(self)):
            out = run.attempt(self, x, None) if x.ndim == 2 else run.attempt(self, None, x)
        return super().forward(x) if out is None else out


class Experts(Accelerated):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = signature(self.stock_class.forward).bind(self, *args, **kwargs).args[1:]
        out = self._routed(*args)
        return super().forward(*args) if out is None else out

    def _routed(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """None if they have changed into something that only their own code computes."""
        x = hidden_states.to(dtype) if (dtype := autocast_dtype(hidden_states)) else hidden_states
        if not is_tracing() and (run := self._kernmill(self)):
            return (run.cast(dtype) if dtype else run)(x, weights, ids).to(hidden_states.dtype)
        try:
            part = _describe.ungated_experts(self)
        except _describe.Unsuited as why:
            if any(isinstance(child, Quantized) for child in self.children()):
                raise UnsupportedError(f"{type(self).__name__} is quantized, but {why}") from None
            return None
        part = parts.Experts(*_plan.cast(dtype, *part)) if dtype else part
        return part.around(_describe.gate_of(self), x, weights, ids).to(hidden_states.dtype)


class DenseExperts(Experts):
    """Each expert gets a row for every token. One of zeros gives zeros, and is skipped."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        stack: Any = self.gate_up_proj
        rows = hidden_states.reshape(stack.shape[0], -1, hidden_states.shape[-1])
        ids = torch.arange(len(rows), device=rows.device)[:, None].where(rows.any(-1), -1)
        ids = ids.view(-1, 1)
        out = self._routed(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))
        return self.stock_class.forward(self, hidden_states) if out is None else out


class Recurrent(Accelerated):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        own = self.stock_class.forward
        return (own if is_tracing() else _recurrent.on_kernels(own))(self, *args, **kwargs)


class DecoderLayer(Accelerated):
    """A decoder layer in one call."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        out = self._fused(*args, **kwargs) if len(args) == 1 and not is_tracing() else None
        return super().forward(*args, **kwargs) if out is None else out

    def _fused(
        self,
        x: Tensor,
        attention_mask: Any = None,
        position_embeddings: Any = None,
        cache: Any = None,
        past_key_values: Any = None,  # The cache's name in older releases.
        **options: Any,
    ) -> Tensor | None:
        """None if the step is not one that a single call serves."""
        mask = mask_of(attention_mask)
        if type(position_embeddings) is not tuple or len(position_embeddings) != 2:
            return None
        if not mask or not mask.causal or _attention.asked(options) - _attention.BYSTANDERS:
            return None
        if autocast_dtype(x) or (run := self._kernmill(self)) is None:
            return None
        attention: Any = self._modules["self_attn"]
        layer = _room.layer_of(past_key_values if cache is None else cache, attention.layer_idx)
        batch, new, _ = x.shape
        if layer is None or (batch, (old := _room.held(layer)) + new) != (mask.batch, mask.keys):
            return None
        if old and layer.keys.shape[0] != batch:
            raise ArgumentError(f"cache: expected a batch of {batch}, got {layer.keys.shape[0]}")
        if self._records_routing(options) or _needs_autograd(x, run, layer):
            return None
        room = _room.reserve(layer, x, old, *run.cache_shape)
        out = run.attempt(self, x, *room.blocks, *_step(mask, room, *position_embeddings))
        if out is not None:
            _room.extend(layer, room, old, new)
        return out

    def _records_routing(self, options: dict[str, Any]) -> bool:
        if (asked := options.get("output_router_logits")) is not None:
            return asked
        attention: Any = self._modules["self_attn"]
        return vars(attention.config).get("output_router_logits", False)


def _needs_autograd(x: Tensor, run: _plan.Bound, layer: Any) -> bool:
    """What a kernel writes into a cache is hidden from it, and a backward pass must raise."""
    if not torch.is_grad_enabled():
        return False
    cached = (layer.keys, layer.values) if layer.is_initialized else ()
    return any(each.requires_grad for each in (x, *cached, *run.tensors()))


def _step(mask: Mask, room: _room.Room, cos: Tensor, sin: Tensor) -> tuple[Any, ...]:
    """The arguments that the layers of one step have in common."""
    if (key := ("step", room.capacity, room.used, id(cos), id(sin))) not in mask.derived:
        angles = (each.expand(mask.batch, -1, -1) for each in (cos, sin))
        slots = mask.count(mask.batch, room.capacity)[:, None] + (
            mask.count(mask.queries) + room.used
        )
        table = mask.table(room.capacity, room.used + mask.queries - mask.keys, room.capacity)
        step = *angles, slots, table, *mask.sequences, mask.window
        mask.derived[key] = step, cos, sin
    return mask.derived[key][0]


_FORWARDS: dict[type, Any] = {
    parts.Linear: Linear,
    parts.RmsNorm: Norm,
    parts.LayerNorm: Norm,
    parts.Mlp: Mlp,
    parts.Experts: Experts,
    parts.Layer: DecoderLayer,
}
