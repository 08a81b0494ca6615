"""Paged attention with 32 query heads on 8 KV heads of 128, in bf16, on shuffled pages of 16."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.cuda.timing import Row, Run
from kernmill import ops

HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 16


def attention(lengths: list[int], prefill: bool, device: str, fp8: bool = False) -> Row:
    """With `fp8`, that is the dtype of kernmill's caches, and the peer is kernmill in bf16."""
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    counts = [-(-length // PAGE) for length in lengths]
    pages = torch.randperm(sum(counts)).int().split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)
    starts = [0, *itertools.accumulate(lengths if prefill else [1] * len(lengths))]
    q = randn(starts[-1], HEADS, SIZE)
    k, v = randn(2, sum(counts), PAGE, KV_HEADS, SIZE)
    if fp8:
        k, v = (cache.to(torch.float8_e4m3fn).to(q.dtype) for cache in (k, v))

    def unpaged(cache: Tensor, seq: int) -> Tensor:
        return cache[pages[seq]].flatten(0, 1)[: lengths[seq]].transpose(0, 1)

    def reference() -> Tensor:
        rows = []
        for seq, (first, last) in enumerate(itertools.pairwise(starts)):
            inputs = q[first:last].transpose(0, 1), unpaged(k, seq), unpaged(v, seq)
            wide = (tensor[None].float() for tensor in inputs)
            rows.append(sdpa(*wide, is_causal=prefill, enable_gqa=True)[0].transpose(0, 1))
        return torch.cat(rows)

    def kernmill(dtype: torch.dtype = q.dtype) -> Run:
        batch = table, ints(lengths), ints(starts) if prefill else None
        return partial(ops.paged_attention, q, *(c.to(dtype, copy=True) for c in (k, v)), *batch)

    def flashinfer(tensor_cores: bool) -> Run:
        import flashinfer

        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
        last = ints([(length - 1) % PAGE + 1 for length in lengths])
        layout = ints([0, *itertools.accumulate(counts)]), torch.cat(pages).to(device), last
        shape, types = (HEADS, KV_HEADS, SIZE, PAGE), {"q_data_type": q.dtype}
        if prefill:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
            wrapper.plan(ints(starts), *layout, *shape, causal=True, **types)
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, use_tensor_cores=tensor_cores
            )
            wrapper.plan(*layout, *shape, **types)
        return partial(wrapper.run, q, (k.clone(), v.clone()))

    def cudnn() -> Run:
        keys, values = (torch.stack([unpaged(c, s) for s in range(len(lengths))]) for c in (k, v))
        queries = q.view(len(lengths), -1, HEADS, SIZE).transpose(1, 2)

        def run() -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = sdpa(queries, keys, values, is_causal=prefill, enable_gqa=True)
            return out.transpose(1, 2)

        return run

    contenders: dict[str, Callable[[], Run]]
    contenders = {"kernmill": kernmill, "FlashInfer": partial(flashinfer, True)}
    if not prefill:
        contenders["FlashInfer, CUDA cores"] = partial(flashinfer, False)
    if len(set(lengths)) == 1:
        contenders["cuDNN, unpaged"] = cudnn
    if fp8:
        contenders = {"kernmill": partial(kernmill, torch.float8_e4m3fn), "kernmill bf16": kernmill}
    read = (2 if fp8 else 4) * sum(lengths) * KV_HEADS * SIZE
    pairs = sum(length * (length + 1) // 2 if prefill else length for length in lengths)
    return Row(reference, contenders, read, 4 * pairs * HEADS * SIZE)
