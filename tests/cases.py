"""Arguments for the ops. A case makes several calls, which differ only in their dynamic sizes."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import kernmill as km

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3 = torch.float8_e4m3fn


def randn(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def awkward(tensor):
    """The same values, one element into their storage, with odd strides and NaN in the gaps."""
    fill = math.nan if tensor.is_floating_point() else 2**30
    padded = [size + 1 for size in tensor.shape]
    storage = torch.full((1 + math.prod(padded),), fill, dtype=tensor.dtype)
    return storage[1:].view(padded)[tuple(map(slice, tensor.shape))].copy_(tensor)


def weight(dtype, shape, kind):
    """`kind` is None for a tensor, or the arguments of km.quantize."""
    dense = randn(dtype, *shape, scale=shape[-1] ** -0.5)
    if kind is None:
        return dense
    name, group, symmetric = kind
    return km.quantize(dense, name, group=group, symmetric=symmetric)


def rms_norm(dtype, hidden, leading=((1,), (7,), (0,)), weight_dtype=None):
    for shape in leading:
        x = randn(dtype, *shape, hidden, scale=3)
        yield {"x": x, "weight": randn(weight_dtype or dtype, hidden), "eps": 0.5}


def silu_and_mul(dtype, inner, leading=((1,), (9,), (0,))):
    for shape in leading:
        yield {"x": randn(dtype, *shape, 2 * inner, scale=4)}


def rotary_embedding(dtype, size, rotated, neox, index=torch.int64):
    angles = torch.rand(50, rotated // 2) * 6
    for tokens in (1, 11, 0):
        q, k, _ = randn(dtype, tokens, 9, size).split([5, 2, 2], 1)
        positions = torch.randint(50, (tokens,), dtype=index)
        positions[3:4] = -1
        cache = torch.cat((angles.cos(), angles.sin()), 1).to(F32 if neox else dtype)
        yield {"positions": positions, "q": q, "k": k, "cos_sin_cache": cache, "neox": neox}


def write_kv(dtype, size, value_size, block_size, index=torch.int64, **scales):
    cached = E4M3 if scales else dtype
    for tokens, blocks in ((1, 4), (11, 9), (0, 2)):
        slots = torch.randperm(blocks * block_size)[:tokens].to(index)
        slots[2:3] = -1
        yield {
            "k": randn(dtype, tokens, 3, size),
            "v": randn(dtype, tokens, 3, value_size),
            "k_cache": randn(cached, blocks, 3, block_size, size).transpose(1, 2),
            "v_cache": randn(cached, blocks, block_size, 3, value_size),
            "slots": slots,
            **scales,
        }


DECODE = ([1], [700], [17, 0, 130, 64], [])
MIXED = ([(70, 70)], [(1, 300), (33, 34), (0, 5), (17, 50), (2, 2), (3, 1)], [(5, 600)])
LONG = ([(90, 700), (150, 150)],)


def paged_attention(
    dtype, heads, kv_heads, size, block_size, batches, value_size=None, index=torch.int32, **options
):
    """A batch lists lengths, or (queries, length) pairs. Slots that hold no key are NaN."""
    for batch in batches:
        mixed = any(isinstance(item, tuple) for item in batch)
        queries, lengths = zip(*batch, strict=True) if mixed else ([1] * len(batch), batch)
        pages = max([-(-length // block_size) for length in lengths], default=1)
        table = torch.randperm(len(batch) * pages).view(len(batch), pages)
        caches = [
            torch.full((table.numel() + 1, block_size, kv_heads, width), math.nan, dtype=dtype)
            for width in (size, value_size or size)
        ]
        for seq, length in enumerate(lengths):
            keys = torch.arange(length)
            for cache in caches:
                rows = randn(dtype, length, *cache.shape[2:])
                cache[table[seq, keys // block_size], keys % block_size] = rows
            table[seq, -(-length // block_size) :] = 2**30  # Never to be looked at.
            if length > 128:
                table[seq, 1] = -1
        if "k_scale" in options:
            caches = [cache.to(E4M3) for cache in caches]
        args = {
            "q": randn(dtype, sum(queries) + 2 * (mixed and len(batch) > 1), heads, size),
            "k_cache": caches[0],
            "v_cache": caches[1],
            "block_table": table.to(index),
            "seq_lens": torch.tensor(lengths, dtype=index),
        }
        if mixed:
            args["query_start"] = torch.tensor([0, *itertools.accumulate(queries)], dtype=index)
        per_head = {"alibi_slopes": torch.rand(heads) / 8, "sinks": randn(dtype, heads, scale=3)}
        yield args | {name: per_head.get(name, value) for name, value in options.items()}


def linear(dtype, n, k, kind=None, bias=False, rows=(1, 3, 8, 13, 70, 0), **options):
    matrix = weight(dtype, (n, k), kind)
    for count in rows:
        args = {
            "x": randn(dtype, *(count if isinstance(count, tuple) else [count]), k),
            "weight": matrix,
        }
        yield args | ({"bias": randn(dtype, n)} if bias else {}) | options


def topk_softmax(dtype, experts, k, renormalize):
    for tokens in (1, 9, 0):
        logits = randn(dtype, tokens, experts, scale=2)
        logits[1:2] = logits[1:2].round()  # Ties.
        logits[2:3, 1:] = -math.inf
        yield {"logits": logits, "k": k, "renormalize": renormalize}


def fused_experts(dtype, hidden, inner, kind=None, extras=False, tokens=(1, 9, 75, 0), **options):
    experts, k = 5, 2
    args = {
        "w13": weight(dtype, (experts, 2 * inner, hidden), kind),
        "w2": weight(dtype, (experts, hidden, inner), kind),
    }
    if extras:
        args["w13_bias"], args["w2_bias"] = (
            randn(dtype, experts, 2 * inner),
            randn(F32, experts, hidden),
        )
        args["expert_map"] = torch.tensor([4, 0, -1, 3, 1, 2, -1], dtype=torch.int32)
    for count in tokens:
        scores = torch.randn(count, 7 if extras else experts)
        scores[:, 0] += 3  # More rows than one tile holds.
        shares, ids = scores.softmax(-1).topk(k)
        ids[4:5], ids[5:6, 1] = -1, -1
        routing = {"topk_weights": shares, "topk_ids": ids if extras else ids.int()}
        yield {"x": randn(dtype, count, hidden), **args, **routing, **options}


class Case(NamedTuple):
    make: Callable
    args: tuple
    options: dict
    strided: bool  # Every tensor is made awkward, and `out` is passed.
    portable: bool  # Also run on the CPU kernels that an AVX2 host would pass over.

    @property
    def op(self):
        return self.make.__name__

    def calls(self):
        for args in self.make(*self.args, **self.options):
            if self.strided:
                args = {
                    n: awkward(v) if isinstance(v, torch.Tensor) else v for n, v in args.items()
                }
            yield args

    def __str__(self):
        names = {id(DECODE): "decode", id(MIXED): "mixed", id(LONG): "long"}
        words = [names.get(id(a)) or str(a).removeprefix("torch.") for a in self.args]
        words += [f"{k}={v}" if isinstance(v, str) else k for k, v in self.options.items()]
        text = "-".join([self.op, *words, *["strided"] * self.strided])
        return text.translate(str.maketrans(",", "_", " '()[]"))


def case(make, *args, strided=False, portable=False, **options):
    return Case(make, args, options, strided, portable)


INT4, INT8 = ("int4", 128, True), ("int8", None, True)
FP8 = ("fp8", None, True)
EVERY_FORM = (2, 13, 30, 100, 150, 300, 530)  # Rows, for the GPU's tile shapes.
SCALES = {"k_scale": 0.7, "v_scale": 3.0}
ALL_OPTIONS = {"window": 40, "softcap": 2.0, "alibi_slopes": ..., "sinks": ..., "return_lse": True}
CASES = [
    case(rms_norm, F32, 576, portable=True),
    case(rms_norm, F16, 3584, portable=True),
    case(
        rms_norm, BF16, 111, leading=((2, 3), (1, 5)), weight_dtype=F32, strided=True, portable=True
    ),
    case(rms_norm, F16, 1, leading=((),)),
    case(silu_and_mul, F32, 1536, portable=True),
    case(silu_and_mul, F16, 13, strided=True, portable=True),
    case(silu_and_mul, BF16, 4104, leading=((2, 3),)),
    case(rotary_embedding, F32, 64, 64, True),
    case(rotary_embedding, F16, 100, 44, False, index=torch.int32, strided=True, portable=True),
    case(rotary_embedding, BF16, 128, 128, False),
    case(rotary_embedding, BF16, 40, 20, True, strided=True),
    case(write_kv, F32, 64, 64, 16),
    case(write_kv, F16, 100, 36, 5, index=torch.int32, strided=True, portable=True),
    case(write_kv, BF16, 128, 128, 16),
    case(write_kv, BF16, 64, 20, 16, k_scale=0.003, v_scale=30.0, strided=True, portable=True),
    case(write_kv, F32, 64, 64, 16, **SCALES),
    case(paged_attention, F32, 9, 3, 64, 16, DECODE, portable=True),
    case(paged_attention, F32, 4, 1, 40, 7, MIXED, **ALL_OPTIONS, portable=True),
    case(paged_attention, F32, 7, 1, 72, 1, DECODE, **ALL_OPTIONS),
    case(paged_attention, BF16, 8, 2, 128, 16, DECODE, return_lse=True),
    case(paged_attention, BF16, 4, 1, 128, 16, MIXED, scale=0.2),
    case(paged_attention, F16, 7, 1, 100, 5, DECODE, strided=True, portable=True, **ALL_OPTIONS),
    case(paged_attention, F16, 5, 1, 72, 32, MIXED, strided=True, index=torch.int64, **ALL_OPTIONS),
    case(paged_attention, BF16, 20, 1, 256, 16, DECODE),
    case(paged_attention, F16, 2, 2, 256, 128, MIXED, causal=False, return_lse=True),
    case(paged_attention, BF16, 6, 2, 192, 16, DECODE, value_size=128, window=300),
    case(paged_attention, F16, 2, 1, 24, 16, MIXED, value_size=56),
    case(paged_attention, BF16, 3, 1, 192, 8, LONG, value_size=128, window=333),
    case(paged_attention, F16, 4, 2, 64, 16, LONG, return_lse=True),
    case(paged_attention, BF16, 8, 2, 128, 16, DECODE, **SCALES, return_lse=True, portable=True),
    case(paged_attention, F16, 3, 1, 72, 5, MIXED, value_size=40, **SCALES, strided=True),
    case(paged_attention, F32, 4, 2, 48, 16, MIXED, **SCALES),
    case(linear, F32, 70, 300, bias=True, portable=True),
    case(linear, F16, 136, 576, portable=True),
    case(linear, BF16, 8, 1096, bias=True),
    case(linear, BF16, 35, 77, bias=True, rows=((1, 2), (3, 4), (5, 21)), strided=True),
    case(linear, F32, 50, 576, INT4, portable=True),
    case(linear, F32, 17, 10944, INT8, rows=(1, 9)),
    case(linear, F32, 33, 200, ("int8", 32, False), bias=True),
    case(linear, BF16, 144, 2304, INT4, rows=(1, 13, 40)),
    case(linear, F16, 8, 192, ("int4", 64, False), bias=True, strided=True),
    case(linear, BF16, 40, 210, ("int4", 32, False)),
    case(linear, BF16, 40, 333, ("int8", None, False)),
    case(linear, F16, 40, 320, ("int8", 128, True)),
    case(linear, BF16, 20, 101, ("int4", 24, False), bias=True),
    case(linear, BF16, 72, 576, INT4, act_quant="int8", portable=True),
    case(linear, F16, 24, 210, ("int4", 32, False), act_quant="int8", bias=True, strided=True),
    case(linear, BF16, 40, 333, INT8, act_quant="int8", portable=True),
    case(linear, F16, 24, 256, ("int8", 64, False), act_quant="int8"),
    case(linear, F32, 20, 101, ("int8", 20, True), act_quant="int8"),
    case(linear, BF16, 200, 136, bias=True, rows=EVERY_FORM),
    case(linear, BF16, 20, 5000, bias=True, rows=(40,), strided=True),
    case(linear, F16, 72, 4200, ("int4", 96, False), bias=True, rows=(70,)),
    case(linear, BF16, 20, 9000, ("int8", None, False), act_quant="int8", bias=True, rows=(40,)),
    case(linear, F16, 70, 64, rows=((2, 1), (5, 21)), strided=True),
    case(linear, BF16, 150, 448, ("int4", 96, False), rows=EVERY_FORM),
    case(linear, F16, 136, 200, ("int8", None, False), act_quant="int8", rows=EVERY_FORM),
    case(linear, BF16, 24, 192, ("int4", None, True), act_quant="int8"),
    case(linear, BF16, 40, 333, FP8, bias=True, portable=True),
    case(linear, F16, 40, 256, ("fp8", 128, True)),
    case(linear, F32, 20, 100, ("fp8", 32, True), act_quant="fp8"),
    case(linear, BF16, 136, 330, FP8, act_quant="fp8", bias=True, rows=EVERY_FORM, portable=True),
    case(linear, F16, 24, 256, ("fp8", 128, True), act_quant="fp8", strided=True),
    case(topk_softmax, F32, 4, 2, True, portable=True),
    case(topk_softmax, BF16, 128, 8, False),
    case(topk_softmax, F16, 70, 37, False, strided=True),
    case(
        fused_experts,
        F32,
        64,
        40,
        extras=True,
        activation="gelu",
        tokens=(1, 9, 130),
        portable=True,
    ),
    case(fused_experts, BF16, 136, 64, tokens=(1, 20, 75, 170, 0)),
    case(fused_experts, F16, 50, 21, extras=True, activation="gelu_tanh", strided=True),
    case(fused_experts, F32, 96, 32, ("int8", 32, False), activation="gelu_tanh"),
    case(fused_experts, BF16, 128, 96, ("int4", 64, True), portable=True),
    case(fused_experts, F16, 64, 64, INT8, extras=True),
    case(fused_experts, BF16, 128, 64, ("int4", 32, False), act_quant="int8"),
    case(fused_experts, F16, 128, 64, INT8, act_quant="int8"),
    case(fused_experts, BF16, 72, 44, FP8, tokens=(3, 140)),
    case(fused_experts, BF16, 128, 64, FP8, act_quant="fp8", extras=True, tokens=(3, 20, 140)),
]
