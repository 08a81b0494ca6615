"""DeepSeek V3.2's indexer, for both devices' benchmarks: 64 heads of 128, on fp8 keys."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.recurrent import Work
from kernmill import ops

_HEADS, _SIZE, _BLOCK = 64, 128, 64


def indexer(seqs: int, queries: int, keys: int, device: str) -> Work:
    q = torch.randn(seqs * queries, _HEADS, _SIZE, dtype=torch.bfloat16, device=device)
    cache = torch.randn(seqs * keys // _BLOCK, _BLOCK, _SIZE, device=device).to(torch.float8_e4m3fn)
    weights, scores = torch.randn(len(q), _HEADS, device=device), q.new_empty(len(q), keys).float()
    table = torch.arange(len(cache), device=device).view(seqs, -1)
    seq_ids = torch.arange(len(q), device=device) // queries
    lengths = torch.full_like(seq_ids, keys)

    def ours(q: Tensor, cache: Tensor) -> Tensor:
        ops.indexer_scores(q, weights, cache, table, seq_ids, lengths, scores)
        return scores

    def theirs(q: Tensor, cache: Tensor) -> Tensor:
        products = q.view(seqs, -1, _SIZE) @ cache.view(seqs, keys, _SIZE).to(q.dtype).mT
        return (weights[:, None] @ products.view(len(q), _HEADS, keys).float().relu())[:, 0]

    return Work((q, cache), ours, {"matmul": theirs}, scores.nbytes, 2 * q.numel() * keys)


WORKS = {
    "indexer-decode-16x8192": partial(indexer, 16, 1, 8192),
    "indexer-prefill-256x8192": partial(indexer, 1, 256, 8192),
}
