"""ggml, the kernels of llama.cpp."""

import math

import torch

from benchmarks.cpu.case import Case
from benchmarks.cpu.checkpoints import StoredGemm
from benchmarks.cpu.peers.ggml_binding import Graph
from benchmarks.cpu.workloads import Attention, DenseGemm, Moe, QuantizedGemm


def dense_gemm(work: DenseGemm) -> Case:
    graph = Graph()
    product = graph.op("mul_mat", graph.borrow(work.weight.clone()), graph.borrow(work.x.float()))
    return Case(graph.finish(product), work.weight.nbytes)


def quantized_gemm(work: QuantizedGemm, kind: str, repack: bool = False) -> Case:
    graph = Graph()
    product = graph.op("mul_mat", graph.weight(work.weight, kind, repack), graph.borrow(work.x))
    return Case(graph.finish(product), graph.weight_bytes)


def stored_gemm(work: StoredGemm, repack: bool) -> Case:
    assert work.blocks is not None
    graph = Graph()
    weight = graph.upload(work.blocks, work.name, work.weight.shape, repack)
    return Case(graph.finish(graph.op("mul_mat", weight, graph.borrow(work.x))), graph.weight_bytes)


def flash_attention(work: Attention, fold: bool = False) -> Case:
    """The cache is f16, llama.cpp's default, and not paged."""
    graph, mask = Graph(), None
    if work.prefill:
        mask = graph.borrow(torch.full((work.queries, work.queries), -math.inf).half().triu(1))
    q = graph.borrow((work.folded_q() if fold else work.q).float())
    k, v = (graph.borrow(t.to(torch.float16, copy=True)) for t in (work.k, work.v))
    run = graph.finish(graph.op("flash_attn_ext", q, k, v, mask, work.scale, 0, 0))
    if not fold:
        return Case(run, work.cache_bytes(torch.float16))
    shape = len(work.lengths), -1, work.kv_heads, work.head_size
    return Case(run, work.cache_bytes(torch.float16), lambda out: out.view(shape).transpose(1, 2))


def matmul_decode(work: Attention) -> Case:
    """Two products with folded queries, the second over a transposed V cache."""
    graph = Graph()
    q = graph.borrow(work.folded_q().float() * work.scale)
    k = graph.borrow(work.k.to(torch.float16, copy=True))
    v = graph.borrow(work.v.half().mT.contiguous())
    out = graph.op("mul_mat", v, graph.op("soft_max", graph.op("mul_mat", k, q)))
    return Case(graph.finish(out), work.cache_bytes(torch.float16))


def moe(work: Moe, kind: str, repack: bool = False) -> Case:
    graph = Graph()
    op, top_k, tokens = graph.op, work.top_k, work.tokens
    ids = op("argsort_top_k", graph.borrow(work.logits), top_k)
    top = op("get_rows", graph.borrow(work.logits[..., None]), ids)
    shares = op("soft_max", op("reshape_3d", top, top_k, tokens, 1))
    y = op("mul_mat_id", graph.weight(work.w13, kind, repack), graph.borrow(work.x[:, None]), ids)
    y = op("mul_mat_id", graph.weight(work.w2, kind, repack), op("swiglu", y), ids)
    y = op("mul", y, op("reshape_3d", shares, 1, top_k, tokens))
    row = work.x[0].nbytes
    total, *rest = (
        op("view_2d", y, work.hidden, tokens, row * top_k, row * rank) for rank in range(top_k)
    )
    for part in rest:
        total = op("add", total, part)
    return Case(graph.finish(total), graph.weight_bytes)
