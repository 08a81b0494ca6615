"""The parts of a model, as weights and the ops that use them. Tokens lie along the first axis.

Each part compiles to one artifact, of microkernels alone. Its key is its signature, so it must
read nothing but its arguments: no setting, and no code outside kernmill.
"""

from typing import Any, NamedTuple

from torch import Tensor

from kernmill import ops
from kernmill._jit.sealed import Sealed
from kernmill.runtime.weight import Weight

_HIDDEN = -1e30  # A term below it hides a key. The least float would overflow in the softmax.


class Linear(NamedTuple):
    weight: Tensor | Weight
    bias: Tensor | None
    act_quant: str | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.into(None, x)

    def into(self, out: Tensor | None, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, act_quant=self.act_quant, out=out)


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


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def __call__(self, x: Tensor) -> Tensor:
        inner = self.gate.weight.shape[0]
        both = x.new_empty(x.shape[0], 2 * inner)
        self.gate.into(both[:, :inner], x)
        self.up.into(both[:, inner:], x)
        return self.down(ops.gated_activation(both, self.activation))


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

    def around(self, gate: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """With the model's own code between the two products."""
        both = ops.grouped_linear(x, self.w13, ids, self.w13_bias, act_quant=self.act_quant)
        inner, each = gate(both.flatten(0, 1)).contiguous(), ids.reshape(-1, 1)
        rows = ops.grouped_linear(inner, self.w2, each, self.w2_bias, act_quant=self.act_quant)
        return ops.sum_experts(rows.view(*ids.shape, x.shape[1]), weights)


class Mixture(NamedTuple):
    router: Linear
    k: int
    renormalize: bool
    experts: Experts
    shared: tuple[Mlp, Linear] | None  # An expert for all tokens, and its gate.

    def __call__(self, x: Tensor) -> Tensor:
        routing = ops.topk_softmax(self.router(x), self.k, renormalize=self.renormalize)
        routed = self.experts(x, *routing)
        if self.shared is None:
            return routed
        shared, gate = self.shared
        return ops._add_branch(routed, shared(x), gate(x))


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


class Branch(NamedTuple):
    """What surrounds attention, or the MLP, in a layer."""

    before: RmsNorm
    after: RmsNorm | None
    scale: float

    def add(self, x: Tensor, result: Tensor) -> Tensor:
        return ops._add_branch(x, _normed(self.after, result), scale=self.scale)


class Layer(NamedTuple):
    first: Branch
    q: Linear
    k: Linear
    v: Linear
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None
    attention: Attention
    output: Linear
    second: Branch
    mlp: Mlp | Mixture

    def __call__(
        self,
        x: Tensor,
        keys: Tensor,
        values: Tensor,
        rotations: Tensor,
        rows: Tensor,
        slots: Tensor,
        table: Tensor,
        lengths: Tensor,
        starts: Tensor | None,
        window: int | None,
    ) -> Tensor:
        normed = self.first.before(x)
        q, k, v = (p(normed).unflatten(1, (-1, keys.shape[3])) for p in (self.q, self.k, self.v))
        q, k = _normed(self.q_norm, q), _normed(self.k_norm, k)
        ops.rotary_embedding(rows, q, k, rotations)
        ops.write_kv(k, v, keys, values, slots)
        mixed = self.attention(q, keys, values, table, lengths, starts, True, window)
        x = self.first.add(x, self.output(mixed.flatten(1)))
        return self.second.add(x, self.mlp(self.second.before(x)))


def _normed(norm: RmsNorm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def _seal(part: Any) -> Sealed:
    dynamic = {
        **{name: {0: "tokens"} for name in ("x", "q", "weights", "ids", "rotations", "rows")},
        "slots": {0: "tokens"},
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
