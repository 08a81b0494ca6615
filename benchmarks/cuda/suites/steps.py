"""Whole steps of examples/llama.py, with PDL and without.

A row that repeats one op cannot show how different kernels disturb each other.
"""

import copy
from functools import lru_cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.cuda.timing import Row, Run
from examples.llama import BLOCK_SIZE, Batch, Model, Source
from kernmill.runtime.drivers import cuda

HEADS, KV_HEADS, WORDS, POSITIONS = 32, 8, 128256, 4096
# Layers, the hidden size and the MLP's.
SHAPES = {"Llama-3.2-1B": (16, 2048, 8192), "Llama-3.1-8B": (32, 4096, 14336)}


@lru_cache(maxsize=1)
def _model(name: str, kind: str, device: str) -> Model:
    """Its layers are copies of a random one, each at its own addresses."""
    layers, hidden, inner = SHAPES[name]
    size, new = hidden // HEADS, {"dtype": torch.bfloat16, "device": device}
    config = SimpleNamespace(
        num_hidden_layers=1,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=POSITIONS,
        rms_norm_eps=1e-5,
    )
    matrices = {
        "embed_tokens": (WORDS, hidden),
        **{f"layers.0.self_attn.{x}_proj": (hidden, hidden) for x in "qo"},
        **{f"layers.0.self_attn.{x}_proj": (KV_HEADS * size, hidden) for x in "kv"},
        **{f"layers.0.mlp.{x}_proj": (inner, hidden) for x in ("gate", "up")},
        "layers.0.mlp.down_proj": (hidden, inner),
    }
    tensors = {key: torch.randn(n, k, **new) / k**0.5 for key, (n, k) in matrices.items()}
    for key in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[key] = torch.ones(hidden, **new)
    named = {f"model.{key}.weight": tensor for key, tensor in tensors.items()}
    frequencies = 5e5 ** -torch.arange(0, 1, 2 / size)
    rotary = SimpleNamespace(original_inv_freq=frequencies, attention_scaling=1)
    source = Source(config, torch.bfloat16, named, rotary, {})
    model = Model(source, device) if kind == "bf16" else Model(source, device, kind, group=128)
    model.layers = [copy.deepcopy(model.layers[0]) for _ in range(layers)]
    return model


def _without_pdl(run: Run) -> Tensor:
    """Each launch reads the attribute's value from there."""
    cuda._PDL[2] = 0
    try:
        return run()
    finally:
        cuda._PDL[2] = 1


def step(name: str, kind: str, tokens: int, keys: int, device: str) -> Row:
    """The last `tokens` of one sequence. The reference is the same step without PDL."""
    model, pages = _model(name, kind, device), POSITIONS // BLOCK_SIZE
    shape = 2, pages, BLOCK_SIZE, KV_HEADS, model.head_size
    caches = [torch.randn(shape, dtype=model.dtype, device=device) for _ in model.layers]
    table, positions = torch.randperm(pages), torch.arange(keys - tokens, keys)
    slots = table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    given = torch.randint(WORDS, (tokens,)), positions, slots, table[None], torch.tensor([keys])
    starts = torch.tensor([0, tokens], device=device) if tokens > 1 else None
    run = partial(model.step, caches, Batch(*(tensor.to(device) for tensor in given), starts))
    serial = partial(_without_pdl, run)

    layers = [m for x in model.layers for m in (x.qkv, x.output, x.gate_up, x.down)]
    weights = [linear.parts[0].weight for linear in (*layers, model.head)]
    read = sum(w.nbytes for w in weights) + sum(c.nbytes for c in caches) * keys // POSITIONS
    flops = 2 * tokens * sum(w.shape[0] * w.shape[1] for w in weights[:-1])
    contenders = {"kernmill": lambda: run, "without PDL": lambda: serial}
    return Row(serial, contenders, read, flops, calls=1)


ROWS = {
    f"step {name} {kind}, {work}": partial(step, name, kind, *sizes)
    for name, kind in (("Llama-3.2-1B", "bf16"), ("Llama-3.1-8B", "bf16"), ("Llama-3.1-8B", "int4"))
    for work, sizes in {
        "decode at 128 keys": (1, 128),
        "decode at 4096 keys": (1, 4096),
        "prefill of 64": (64, 64),
        "prefill of 2048": (2048, 2048),
    }.items()
}
