"""A Llama-style model on kernmill ops, with a paged cache. A step is one `km.jit` artifact.

Several ranks each take a share of every matrix's rows, and gather the products. No sum is split
between them, so they compute what one process would, even with quantized weights.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import kernmill as km
from kernmill import formats, ops
from kernmill.distributed import Communicator

ARCHITECTURES = ("llama", "qwen2")
BLOCK_SIZE = 16
# The rotary table is computed here, and the cache is not quantized.
NEEDLESS = (".inv_freq", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")


def check_architecture(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise km.UnsupportedError(
            f"expected a {' or '.join(ARCHITECTURES)} model, got {config.model_type}"
        )
    settings = config.to_dict() | config.rope_parameters
    # A dynamic rotary embedding is the plain one up to max_position_embeddings, where ours ends.
    served = {"rope_type": ("default", "linear", "dynamic", "yarn", "llama3")}
    served |= {"hidden_act": ("silu",), "partial_rotary_factor": (1, None), "is_causal": (True,)}
    served |= {"use_sliding_window": (False, None), "sliding_window": (None,)}
    for key, values in served.items():
        if key in settings and settings[key] not in values:
            expected = " or ".join(map(repr, values))
            raise km.UnsupportedError(f"{key}: expected {expected}, got {settings[key]!r}")


class Source(NamedTuple):
    """A model as it was read. The config and the names are those of `transformers`."""

    config: Any
    dtype: torch.dtype
    tensors: Mapping[str, Any]  # A matrix may be a `km.Weight`.
    rotary: Any  # Has `original_inv_freq` and `attention_scaling`.
    act_quant: Mapping[str, str]
    neox: bool = True

    @classmethod
    def of(cls, model: Any) -> Self:
        check_architecture(model.config)
        return cls(model.config, model.dtype, model.state_dict(), model.model.rotary_emb, {})


class Projection(NamedTuple):
    weight: Tensor | km.Weight
    bias: Tensor | None
    act_quant: str | None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, act_quant=self.act_quant, out=out)


class Linear(NamedTuple):
    """Projections of the same input, side by side. They are one, unless their encodings differ."""

    parts: list[Projection]

    def __call__(self, x: Tensor) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0](x)
        widths = [part.weight.shape[0] for part in self.parts]
        out = x.new_empty(x.shape[0], sum(widths))
        for part, columns in zip(self.parts, out.split(widths, 1), strict=True):
            part(x, columns)
        return out


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Batch(NamedTuple):
    """The tokens of one step, and where they stand in their sequence."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor
    query_start: Tensor | None


class Loader(NamedTuple):
    """Puts a rank's share of the weights on its device."""

    source: Source
    device: str
    quantize: str | None
    act_quant: str | None
    group: int | None
    rank: int
    ranks: int
    unread: set[str]

    def stored(self, name: str) -> Any:
        if name not in self.source.tensors:
            raise km.ArgumentError(f"expected a tensor {name} in the model")
        self.unread.discard(name)
        return self.source.tensors[name]

    def dense(self, name: str) -> Tensor:
        value = self.stored(name)
        value = value.dequantize() if isinstance(value, km.Weight) else value
        return value.to(self.device, self.source.dtype)

    def linear(self, *names: str, pieces: int | None = None) -> Linear:
        """With `pieces`, each matrix is shared out as that many runs of rows."""
        weights = [self.stored(f"{name}.weight") for name in names]
        modes = {self.source.act_quant.get(f"{name}.weight") for name in names}
        biased = {f"{name}.bias" in self.source.tensors for name in names}
        weight = self._joined(weights) if len(modes) == len(biased) == 1 else None
        if weight is None:
            return Linear([self.linear(name, pieces=pieces).parts[0] for name in names])
        if self.quantize and isinstance(weight, Tensor):
            weight = km.quantize(weight, self.quantize, group=self.group)
        bias = torch.cat([self.dense(f"{name}.bias") for name in names]) if all(biased) else None
        if self.ranks > 1:
            ranges = torch.arange(weight.shape[0]).split([part.shape[0] for part in weights])
            rows = torch.cat([self._share(each.view(pieces or len(each), -1)) for each in ranges])
            weight, bias = weight[rows], None if bias is None else bias[rows]
        mode = self.act_quant or modes.pop()
        mode = mode if isinstance(weight, km.Weight) else None
        return Linear([Projection(weight.to(self.device), bias, mode)])

    def _joined(self, weights: list[Any]) -> Any:
        if all(isinstance(weight, Tensor) for weight in weights):
            return torch.cat(weights).to(self.source.dtype)
        try:
            return formats.cat(weights) if len(weights) > 1 else weights[0]
        except km.ArgumentError:  # Their encodings differ.
            return None

    def _share(self, pieces: Tensor) -> Tensor:
        """Shares are equal. What they have too much repeats the last piece, and is dropped."""
        count = -(-len(pieces) // self.ranks)
        chosen = self.rank * count + torch.arange(count)
        return pieces[chosen.clamp(max=len(pieces) - 1)].flatten()


class Model:
    """Takes a `Source` or a model of `transformers`, and quantizes its dense matrices if asked."""

    def __init__(
        self,
        source: Any,
        device: str,
        quantize: str | None = None,
        act_quant: str | None = None,
        group: int | None = None,
        ranks: Communicator | None = None,
    ) -> None:
        source = source if isinstance(source, Source) else Source.of(source)
        config, group = source.config, group or (64 if quantize == "int4" else None)
        if act_quant and not quantize and km.Weight not in map(type, source.tensors.values()):
            raise km.UnsupportedError(f"expected quantized weights for act_quant={act_quant!r}")
        if group and not quantize:
            raise km.ArgumentError("group: expected None, since quantize is None")
        place = (ranks.rank, ranks.size) if ranks else (0, 1)
        load = Loader(source, device, quantize, act_quant, group, *place, set(source.tensors))

        self.device, self.dtype, self.eps = device, source.dtype, config.rms_norm_eps
        self.config, self.ranks, self.neox = config, ranks, source.neox
        all_heads, all_kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // all_heads
        self.kv_heads = -(-all_kv_heads // load.ranks)  # Each comes with its query heads.
        self.heads = self.kv_heads * all_heads // all_kv_heads

        def layer(name: str) -> Layer:
            return Layer(
                load.dense(f"{name}.input_layernorm.weight"),
                load.linear(*(f"{name}.self_attn.{c}_proj" for c in "qkv"), pieces=all_kv_heads),
                load.linear(f"{name}.self_attn.o_proj"),
                load.dense(f"{name}.post_attention_layernorm.weight"),
                load.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
                load.linear(f"{name}.mlp.down_proj"),
            )

        self.embedding = load.dense("model.embed_tokens.weight")
        self.layers = [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)]
        self.norm = load.dense("model.norm.weight")
        tied = "lm_head.weight" not in source.tensors
        self.head = load.linear("model.embed_tokens" if tied else "lm_head")
        if unread := sorted(name for name in load.unread if not name.endswith(NEEDLESS)):
            raise km.UnsupportedError(f"expected only a Llama's tensors, got {unread[0]}")
        positions = torch.arange(config.max_position_embeddings)
        angles = torch.outer(positions.float(), source.rotary.original_inv_freq.float())
        rotations = torch.cat((angles.cos(), angles.sin()), 1) * source.rotary.attention_scaling
        self.cos_sin = rotations.to(device)

        tokens, blocks = {0: "tokens"}, {1: "blocks"}
        dynamic = {"ids": tokens, "positions": tokens, "slots": tokens, "caches": blocks}
        # Between hosts the collectives are torch's, so the ops are called one by one.
        self.compiles = ranks is None or ranks.shares_memory
        compiled = km.jit(self.forward, dynamic={**dynamic, "block_table": {1: "pages"}})
        self._step = compiled if self.compiles else self.forward

    def whole(self, share: Tensor, width: int) -> Tensor:
        """The columns of all ranks, less those that pad the last shares."""
        return self.ranks.all_gather(share, dim=-1)[..., :width] if self.ranks else share

    def forward(
        self,
        caches: list[Tensor],
        ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start: Tensor | None,
    ) -> Tensor:
        """The logits after the last token. The weights it uses become arguments of the artifact."""
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        attended = self.config.num_attention_heads * self.head_size
        x = self.embedding[ids]
        for layer, (keys, values) in zip(self.layers, caches, strict=True):
            normal = ops.rms_norm(x, layer.attention_norm, eps=self.eps)
            heads = layer.qkv(normal).unflatten(1, (-1, self.head_size))
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
            ops.rotary_embedding(positions, q, k, self.cos_sin, neox=self.neox)
            ops.write_kv(k, v, keys, values, slots)
            mixed = ops.paged_attention(q, keys, values, block_table, seq_lens, query_start)
            x = x + self.whole(layer.output(self.whole(mixed.flatten(1), attended)), hidden)
            normal = ops.rms_norm(x, layer.mlp_norm, eps=self.eps)
            active = ops.silu_and_mul(layer.gate_up(normal))
            x = x + self.whole(layer.down(self.whole(active, inner)), hidden)
        last = ops.rms_norm(x[-1], self.norm, eps=self.eps)
        return self.whole(self.head(last), len(self.embedding))

    def step(self, caches: list[Tensor], batch: Batch) -> Tensor:
        return self._step(caches, *batch)


class Sequence:
    """One sequence and its cache. The pages are shuffled, as a server's would be."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model, pages = model, -(-capacity // BLOCK_SIZE)
        shape = (2, pages, BLOCK_SIZE, model.kv_heads, model.head_size)
        self._caches = [
            torch.empty(shape, dtype=model.dtype, device=model.device) for _ in model.layers
        ]
        table = torch.randperm(pages)
        self._table = table[None].to(model.device)
        self._slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
        # A decode step's id, position, slot and length. A CUDA graph reads them from here.
        self._state = torch.tensor([0, 0, -1, 0], device=model.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._logits = self._decode_step()  # Compiles it. The slot is padding, so nothing changes.
        if model.device.startswith("cuda") and model.compiles:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._logits = self._decode_step()

    def _decode_step(self) -> Tensor:
        ids, positions, slots, lengths = self._state.split(1)
        batch = Batch(ids, positions, slots, self._table, lengths, None)
        return self._model.step(self._caches, batch)

    def prefill(self, prompt: list[int]) -> Tensor:
        count = len(prompt)
        ids, positions, slots, lengths, starts = (
            torch.as_tensor(values).to(self._model.device)
            for values in (prompt, range(count), self._slots[:count], [count], [0, count])
        )
        batch = Batch(ids, positions, slots, self._table, lengths, starts)
        return self._model.step(self._caches, batch)

    def decode(self, token: int, position: int) -> Tensor:
        self._state.copy_(torch.tensor([token, position, int(self._slots[position]), position + 1]))
        if self._graph is None:
            return self._decode_step()
        self._graph.replay()
        return self._logits

    def greedy(self, prompt: list[int], count: int) -> Iterator[int]:
        token = int(self.prefill(prompt).argmax())
        yield token
        for position in range(len(prompt), len(prompt) + count - 1):
            token = int(self.decode(token, position).argmax())
            yield token
