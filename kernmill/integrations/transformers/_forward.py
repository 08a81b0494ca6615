"""What runs in place of a module's `forward`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kernmill.compiler.opaque import is_tracing
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.integrations.transformers import _attention, _describe, _room
from kernmill.integrations.transformers import _parts as parts
from kernmill.integrations.transformers._describe import Quantized, Unsuited
from kernmill.runtime import forks

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


def describe(module: nn.Module) -> Any:
    """The module's part. One that bypasses submodules must not bypass what users hung on them."""
    describer = _describe.describer(module)
    if describer in (_describe.layer, _describe.mlp) and any(_GLOBAL_HOOKS):
        raise Unsuited("all modules have hooks, so its submodules run one by one")
    for inner in module.modules():
        if inner is module or isinstance(inner, Quantized):
            continue
        check_forward(inner)
        hooks = (*inner._forward_hooks.values(), *inner._forward_pre_hooks.values())
        names = {getattr(hook, "__name__", "") for hook in hooks}
        if names - {"output_capturing_hook"}:  # That is transformers' own.
            raise Unsuited("a submodule has hooks, so its submodules run one by one")
    return describer(module)


def check_forward(module: nn.Module) -> None:
    if not isinstance(vars(module).get("forward"), Replacement | None):
        raise Unsuited("another library has replaced a forward in it")


class _Watch:
    """Tells when a module's submodules, weights, hooks or forwards have changed."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._hooks_made = module, -1
        self._tables: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        self._seen: list[Any] = []  # Kept alive, so that no new object takes one's id.
        self._ids: list[int] = []

    def changed(self) -> bool:
        ids, made = self._ids, RemovableHandle.next_id
        if made == self._hooks_made and [*map(id, self._watched())] == ids:
            return False
        # Of the empty tables only those of hooks can come to matter, and torch counts hooks.
        self._tables = [table.values() for table in self._all_tables() if table]
        self._attributes = [*map(vars, self._module.modules())]
        self._seen = [*self._watched()]
        self._hooks_made, self._ids = made, [*map(id, self._seen)]
        return self._ids != ids

    def _watched(self) -> Iterator[Any]:
        return chain(*self._tables, map(dict.get, self._attributes, repeat("forward")))

    def _all_tables(self) -> Iterator[dict[Any, Any]]:
        yield from _GLOBAL_HOOKS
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
        self._watch, self._lock = _Watch(module), forks.lock()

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
        if old and layer.keys.shape[0] != batch:
            raise ArgumentError(f"cache: expected a batch of {batch}, got {layer.keys.shape[0]}")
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
        raise UnsupportedError(
            f"{type(module).__name__} runs as one kernel, so it cannot honour a hook on its"
            " activation, or another such change since it was accelerated"
        )
    return run(hidden_states, top_k_weights, top_k_index)
