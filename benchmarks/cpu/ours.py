"""kernmill's contenders: eager calls of `kernmill.ops` that allocate their results."""

import copy

import torch

import kernmill as km
from benchmarks.cpu.case import Case
from benchmarks.cpu.models import GROUP, Generation, pretrained
from benchmarks.cpu.weights import Grid
from benchmarks.cpu.workloads import (
    Attention,
    DenseGemm,
    Moe,
    QuantizedGemm,
    RowOp,
    TinyOp,
    WriteKv,
)
from examples import llama
from kernmill import ops

BLOCK_SIZE = 16


def _weight(grid: Grid, reduce_range: bool = False) -> km.Weight:
    def quantize() -> km.Weight:
        group = grid.group if grid.group < grid.shape[-1] else None
        format = f"int{grid.bits}"
        return km.quantize(grid.dense, format, group=group, reduce_range=reduce_range).to("cpu")

    return copy.deepcopy(grid.converted(f"kernmill {reduce_range}", quantize))


def _blocks_in(cache_bytes: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> int:
    return cache_bytes // (2 * BLOCK_SIZE * kv_heads * head_size * dtype.itemsize)


def dense_linear(work: DenseGemm) -> Case:
    x, weight = work.x, work.weight.clone()
    return Case(lambda: ops.linear(x, weight), weight.nbytes)


def quantized_linear(
    work: QuantizedGemm, act_quant: str | None = "int8", reduce_range: bool = False
) -> Case:
    x, weight = work.x, _weight(work.weight, reduce_range)
    return Case(lambda: ops.linear(x, weight, act_quant=act_quant), weight.nbytes)


def attention(work: Attention, cache_bytes: int = 0) -> Case:
    """With `cache_bytes`, the pages lie in one cache of that size, which is not rotated."""
    blocks = _blocks_in(cache_bytes, work.kv_heads, work.head_size, work.k.dtype)
    k, v, table = work.paged(BLOCK_SIZE, blocks)
    q = work.q.transpose(1, 2).flatten(0, 1).contiguous()
    lengths = torch.tensor(work.lengths, dtype=torch.int32)
    starts = torch.arange(len(lengths) + 1).int() * work.queries if work.prefill else None
    return Case(
        lambda: ops.paged_attention(q, k, v, table, lengths, starts),
        0 if cache_bytes else work.nbytes,
    )


def write_kv(work: WriteKv, cache_bytes: int) -> Case:
    k, v = work.k, work.v
    tokens, kv_heads, head_size = k.shape
    blocks = _blocks_in(cache_bytes, kv_heads, head_size, k.dtype)
    k_cache, v_cache = (t.new_zeros(blocks, BLOCK_SIZE, kv_heads, head_size) for t in (k, v))
    slots = torch.randperm(blocks * BLOCK_SIZE)[:tokens].clone()
    return Case(
        lambda: ops.write_kv(k, v, k_cache, v_cache, slots),
        result=lambda _: torch.stack([cache.flatten(0, 1)[slots] for cache in (k_cache, v_cache)]),
    )


def moe(work: Moe) -> Case:
    w13, w2 = _weight(work.w13), _weight(work.w2)

    def run() -> torch.Tensor:
        shares, ids = ops.topk_softmax(work.logits, work.top_k)
        return ops.fused_experts(work.x, w13, w2, shares, ids, act_quant="int8")

    return Case(run, w13.nbytes + w2.nbytes)


def rms_norm(work: RowOp) -> Case:
    return work.case(ops.rms_norm)


def silu_and_mul(work: RowOp) -> Case:
    return work.case(ops.silu_and_mul)


def generation(work: Generation) -> Case:
    """The example's model, in which each step is one `km.jit` artifact."""
    model = llama.Model(pretrained(torch.bfloat16), "cpu", f"int{work.bits}", "int8", GROUP)
    tokens = work.tokens.tolist()
    sequence = llama.Sequence(model, len(tokens))

    def decode() -> torch.Tensor:
        for position, token in enumerate(tokens):
            logits = sequence.decode(token, position)
        return logits

    return Case(decode if work.step == 1 else lambda: sequence.prefill(tokens), 0, work.centered)


def tiny_op(work: TinyOp) -> Case:
    x = work.x
    return Case(lambda: ops.silu_and_mul(x))
