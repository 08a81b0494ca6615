"""A Llama-style model on kernmill ops, with a paged cache. A step is one `km.jit` artifact."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernmill as km
from kernmill import ops

ARCHITECTURES = ("llama", "qwen2")
BLOCK_SIZE = 16


class Linear(NamedTuple):
    weight: Tensor | km.Weight
    bias: Tensor | None
    act_quant: str | None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias, act_quant=self.act_quant)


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


class Model:
    """Takes its weights from a model of `transformers`, and quantizes the linear ones if asked."""

    def __init__(
        self,
        source: Any,
        device: str,
        quantize: str | None = None,
        act_quant: str | None = None,
        group: int | None = None,
    ) -> None:
        config, group = source.config, group or (64 if quantize == "int4" else None)
        windowed = getattr(config, "use_sliding_window", False)
        if config.model_type not in ARCHITECTURES or config.hidden_act != "silu" or windowed:
            raise km.UnsupportedError(
                f"expected a {' or '.join(ARCHITECTURES)} model with SiLU and full attention,"
                f" got {config.model_type}"
            )

        def placed(parameter: Tensor) -> Tensor:
            return parameter.detach().to(device)

        def linear(*parts: Any) -> Linear:
            """Projections of the same input are joined into one."""
            weight = torch.cat([part.weight.detach() for part in parts])
            bias = None if parts[0].bias is None else placed(torch.cat([p.bias for p in parts]))
            stored = km.quantize(weight, quantize, group=group) if quantize else weight
            return Linear(stored.to(device), bias, act_quant)

        body = source.model
        self.device, self.dtype, self.eps = device, source.dtype, config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size = body.layers[0].self_attn.head_dim
        self.embedding = placed(body.embed_tokens.weight)
        self.layers = [
            Layer(
                placed(layer.input_layernorm.weight),
                linear(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                linear(layer.self_attn.o_proj),
                placed(layer.post_attention_layernorm.weight),
                linear(layer.mlp.gate_proj, layer.mlp.up_proj),
                linear(layer.mlp.down_proj),
            )
            for layer in body.layers
        ]
        self.norm, self.head = placed(body.norm.weight), linear(source.lm_head)
        positions = torch.arange(config.max_position_embeddings)
        angles = torch.outer(positions.float(), body.rotary_emb.inv_freq.float())
        rotations = torch.cat((angles.cos(), angles.sin()), 1) * body.rotary_emb.attention_scaling
        self.cos_sin = placed(rotations)

        tokens, blocks = {0: "tokens"}, {1: "blocks"}
        dynamic = {"ids": tokens, "positions": tokens, "slots": tokens, "caches": blocks}
        self._step = km.jit(self.forward, dynamic={**dynamic, "block_table": {1: "pages"}})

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
        x = self.embedding[ids]
        for layer, (keys, values) in zip(self.layers, caches, strict=True):
            qkv = layer.qkv(ops.rms_norm(x, layer.attention_norm, eps=self.eps))
            heads = qkv.unflatten(1, (-1, self.head_size))
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
            ops.rotary_embedding(positions, q, k, self.cos_sin)
            ops.write_kv(k, v, keys, values, slots)
            mixed = ops.paged_attention(q, keys, values, block_table, seq_lens, query_start)
            x = x + layer.output(mixed.flatten(1))
            gate_up = layer.gate_up(ops.rms_norm(x, layer.mlp_norm, eps=self.eps))
            x = x + layer.down(ops.silu_and_mul(gate_up))
        return self.head(ops.rms_norm(x[-1], self.norm, eps=self.eps))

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
        if model.device.startswith("cuda"):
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
