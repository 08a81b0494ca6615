"""What runs in place of a module's `forward`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kernmill.compiler.opaque import is_tracing
from kernmill.errors import UnsupportedError
from kernmill.integrations.transformers import _attention, _describe, _room
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._describe import Quantized, Unsuited


def describe(module: nn.Module) -> Any:
    """The module's part. One that bypasses submodules must not bypass what users hung on them."""
    for inner in module.modules():
        if not isinstance(vars(inner).get("forward"), Replacement | None):
            raise Unsuited("another library has replaced a forward in it")
        hooks = (*inner._forward_hooks.values(), *inner._forward_pre_hooks.values())
        names = {getattr(hook, "__name__", "") for hook in hooks}
        if inner is not module and names - {"output_capturing_hook"}:  # That is transformers' own.
            raise Unsuited("a submodule has hooks, so its submodules run one by one")
    return _describe.describer(module)(module)


class _Watch:
    """Tells when a module's submodules, weights or hooks have changed."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._hooks_made = module, -1
        self._tables: list[Any] = []
        self._seen: list[Any] = []  # Kept alive, so that no new object takes one's id.
        self._ids: list[int] = []

    def changed(self) -> bool:
        ids, made = self._ids, RemovableHandle.next_id
        if made == self._hooks_made and [*map(id, chain.from_iterable(self._tables))] == ids:
            return False
        # Of the empty tables only those of hooks can come to matter, and torch counts hooks.
        self._tables = [table.values() for table in self._all_tables() if table]
        self._seen = [*chain.from_iterable(self._tables)]
        self._hooks_made, self._ids = made, [*map(id, self._seen)]
        return self._ids != ids

    def _all_tables(self) -> Iterator[dict[Any, Any]]:
        for inner in self._module.modules():
            yield from (inner._modules, inner._parameters)
            yield from (inner._forward_hooks, inner._forward_pre_hooks)
            if isinstance(inner, Quantized):
                yield inner.held


class Replacement:
    """Runs a module's part, and describes it anew if it changes.

    A module that no longer has a part runs its own code.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.part: Any = None
        self._run: Callable[..., Tensor] | None = None
        self._watch, self._lock = _Watch(module), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)

    def compiled(self) -> Callable[..., Tensor] | None:
        if is_tracing():
            return self.part
        with self._lock:
            if self._watch.changed():
                self.part = self._run = None
                with suppress(Unsuited):
                    self.part = describe(self.module)
                    self._run = parts.COMPILED[type(self.part)].bind(self.part)
            return self._run

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)


class Rows(Replacement):
    """For a module that treats each row of its one argument by itself."""

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = *args, *kwargs.values()
        if (run := self.compiled()) is None:
            return self.original(x)
        out = run(x.reshape(-1, x.shape[-1]))
        return out.view(*x.shape[:-1], out.shape[1])


class Layer(Replacement):
    """A decoder layer in one call. Where that cannot be, its own code calls its submodules."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        out = self._fused(*args, **kwargs) if len(args) == 1 and not is_tracing() else None
        return self.original(*args, **kwargs) if out is None else out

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
        mask = getattr(attention_mask, "_kernmill", None)
        attention = self.module._modules["self_attn"]
        if not mask or not mask.causal or attention.training or _attention.unhonoured(options):
            return None
        if (run := self.compiled()) is None or self._records_routing(options):
            return None
        layer = _room.layer_of(past_key_values if cache is None else cache, attention.layer_idx)
        batch, new, hidden = x.shape
        if layer is None or (batch, (old := _room.held(layer)) + new) != (mask.batch, mask.keys):
            return None
        size = attention.head_dim
        room = _room.reserve(layer, x, old, self.part.k.weight.shape[0] // size, size)
        step = _step(mask, room, *position_embeddings)
        out = run(x.reshape(-1, hidden), *room.blocks, *step)
        _room.extend(layer, room, old, new)
        return out.view(batch, new, hidden)

    def _records_routing(self, options: dict[str, Any]) -> bool:
        if not isinstance(self.part.mlp, parts.Mixture):
            return False
        asked = options.get("output_router_logits")
        return self.module.self_attn.config.output_router_logits if asked is None else asked


def _step(mask: _attention.Mask, room: _room.Room, cos: Tensor, sin: Tensor) -> tuple[Any, ...]:
    """The arguments that the layers of one step have in common."""
    if (key := ("step", room.capacity, room.used, id(cos))) not in mask.derived:
        pairs = cos.shape[-1] // 2
        rotations = torch.cat((cos[..., :pairs], sin[..., :pairs]), -1).expand(mask.batch, -1, -1)
        rows = mask.count(mask.batch * mask.queries)
        slots = mask.count(mask.batch, room.capacity)[:, None] + (rows[: mask.queries] + room.used)
        table = mask.table(room.capacity, room.used + mask.queries - mask.keys, room.capacity)
        step = rotations.flatten(0, 1), rows, slots.flatten(), table, *mask.sequences, mask.window
        mask.derived[key] = step, cos
    return mask.derived[key][0]


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What transformers' experts interface calls."""
    if "_kernmill" not in vars(module):
        module._kernmill = Replacement(module)
    if (run := module._kernmill.compiled()) is None:
        raise UnsupportedError(f"{type(module).__name__} has changed since it was accelerated")
    return run(hidden_states, top_k_weights, top_k_index)
