"""The parts of a model, as weights and the ops that use them. Tokens lie along the first axis.

Each part compiles to one artifact. Its key is its signature, so it must read nothing but its
arguments: no setting, and no code outside kernmill that an `Own` does not stand for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from kernmill import ops
from kernmill._jit.sealed import Sealed
from kernmill.integrations.transformers._own import Opaque, Own
from kernmill.runtime.weight import Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_HIDDEN = -1e30  # A term below it hides a key. The least float would overflow in the softmax.


class Linear(NamedTuple):
    weight: Tensor | Weight
    bias: Tensor | None
    act_quant: str | None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, act_quant=self.act_quant)


class RmsNorm(NamedTuple):
    weight: Tensor
    eps: float
    unit_offset: bool

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps, unit_offset=self.unit_offset)


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps)


class Activation(NamedTuple):
    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)


class Mlp(NamedTuple):
    own: Own

    def __call__(self, x: Tensor | None, hidden: Tensor | None) -> Tensor:
        """One of the two is given: rows, or [seqs, new, width]."""
        return self.own.module()(x if hidden is None else hidden)


class Experts(NamedTuple):
    w13: Tensor | Weight
    w2: Tensor | Weight
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    act_quant: str | None
    activation: str | None = None  # None for a gate that the kernel lacks.
    gate: str = "first"

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return ops.fused_experts(x, topk_weights=weights, topk_ids=ids, **self._asdict())

    def module(self) -> Any:
        """As a model's code calls it."""
        return lambda x, ids, weights: self(x, weights, ids)

    def around(self, gate: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """With the model's own code between the two products."""
        both = ops.grouped_linear(x, self.w13, ids, self.w13_bias, act_quant=self.act_quant)
        inner, each = gate(both.flatten(0, 1)).contiguous(), ids.reshape(-1, 1)
        rows = ops.grouped_linear(inner, self.w2, each, self.w2_bias, act_quant=self.act_quant)
        return ops.sum_experts(rows.view(*ids.shape, x.shape[1]), weights)


class Attention(NamedTuple):
    """Over caches of one token a block, so that any token can be padding."""

    scale: float
    softcap: float | None
    sinks: Tensor | None

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        lengths: Tensor,
        starts: Tensor | None,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        options = {"causal": causal, "window": window, **self._asdict()}
        return ops.paged_attention(q, keys, values, table, lengths, starts, **options)


class MaskedAttention(NamedTuple):
    """Under any mask [seqs, 1 or heads, queries, keys], of truths or of terms for the scores."""

    attention: Attention

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        lengths: Tensor,
        starts: Tensor | None,
        mask: Tensor,
    ) -> Tensor:
        def entry(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
            query = q_index - lengths[seq]  # The queries are the last tokens: count from the end.
            return mask[seq, head if mask.shape[1] > 1 else 0, query, kv_index]

        hooks: dict[str, Any] = {"mask_mod": entry}
        if mask.is_floating_point():
            hooks["mask_mod"] = lambda *place: entry(*place).float() > _HIDDEN
            hooks["score_mod"] = lambda score, *place: score + entry(*place).float()
        options = {"causal": False, **hooks, **self.attention._asdict()}
        return ops.paged_attention(q, keys, values, table, lengths, starts, **options)


@dataclass
class Step:
    """The cache and the mask that a layer's own code gets. It must write once, and attend once."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    sequences: tuple[Tensor, Tensor, Tensor | None]  # The table, the lengths and the starts.
    window: int | None
    cached: tuple[Any, ...] = ()
    has_attended: bool = False

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
        if self.cached:
            raise TypeError("it writes to the cache twice")
        ops.write_kv(_rows(key), _rows(value), self.keys, self.values, self.slots.flatten())
        self.cached = Opaque("cached keys"), Opaque("cached values")
        return self.cached

    def attend(self, query: Tensor, key: Any, value: Any, part: Attention) -> Tensor:
        if self.has_attended or [*map(id, self.cached)] != [id(key), id(value)]:
            raise TypeError("it does not attend once to what it has cached")
        self.has_attended = True
        out = part(_rows(query), self.keys, self.values, *self.sequences, True, self.window)
        return out.unflatten(0, self.slots.shape)


def _rows(heads: Tensor) -> Tensor:
    """[seqs, heads, new, size] as [tokens, heads, size]."""
    return heads.transpose(1, 2).flatten(0, 1)


class Layer(NamedTuple):
    own: Own
    cache_name: str
    bystanders: tuple[str, ...]  # Further arguments, which must have no bearing on its result.

    def __call__(
        self,
        hidden: Tensor,
        keys: Tensor,
        values: Tensor,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        table: Tensor,
        lengths: Tensor,
        starts: Tensor | None,
        window: int | None,
    ) -> Tensor:
        return self.run(
            hidden, cos, sin, Step(keys, values, slots, (table, lengths, starts), window)
        )

    def run(self, hidden: Tensor, cos: Tensor, sin: Tensor, step: Any) -> Tensor:
        options = {self.cache_name: step} | {name: Opaque(name) for name in self.bystanders}
        layer = self.own.module()
        return layer.forward(hidden, attention_mask=step, position_embeddings=(cos, sin), **options)


def _seal(part: Any) -> Sealed:
    dynamic = {
        **{name: {0: "tokens"} for name in ("x", "q", "weights", "ids")},
        **{name: {0: "seqs", 1: "new"} for name in ("hidden", "cos", "sin", "slots")},
        "keys": {0: "blocks"},
        "values": {0: "blocks"},
        "table": {0: "seqs", 1: "pages"},
        "lengths": {0: "seqs"},
        "starts": {0: "seqs+1"},
        "mask": {0: "seqs", 2: "queries", 3: "pages"},
    }
    own = {name: axes for name, axes in dynamic.items() if name in part.__call__.__annotations__}
    return Sealed(part.__name__, part.__call__, own)


_PARTS = Linear, RmsNorm, LayerNorm, Mlp, Experts, Attention, MaskedAttention, Layer
COMPILED = {part: _seal(part) for part in _PARTS}
