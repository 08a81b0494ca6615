"""Attention on engines' cache layouts, for both devices. All is bf16, in shuffled pages of 16."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernmill import ops
from kernmill.compat import sglang, vllm

HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 16
LATENT, ROTARY, SCALE = 512, 64, SIZE**-0.5
NATIVE = "kernmill, native layout"
Run = Callable[[], Tensor]


class Work(NamedTuple):
    """A contender is a function that makes a call on a fresh copy of its data."""

    reference: Run
    contenders: dict[str, Callable[[], Run]]  # kernmill's is the first.
    bytes: int
    flops: int


def randn(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def giving(result: Tensor, function: Callable[..., Any], *args: Any) -> Run:
    def run() -> Tensor:
        function(*args)
        return result

    return run


def shuffled(keys: Tensor, page: int) -> tuple[Tensor, Tensor]:
    """[..., seqs, length, heads, size] as pages in a random order, and their table."""
    pages = keys.flatten(-4, -3).unflatten(-3, (-1, page))
    order = torch.randperm(pages.shape[-4], device=keys.device)
    return pages.index_select(-4, order), order.argsort().int().view(keys.shape[-4], -1)


class _Batch:
    """Sequences of one length. Each method but `reference` makes a call in one layout."""

    def __init__(self, seqs: int, length: int, queries: int, dtype: torch.dtype, device: str):
        self.length, self.queries, self.dtype = length, queries, dtype
        self.q = randn(device, seqs * queries, HEADS, SIZE)
        self.kv = randn(device, 2, seqs, length, KV_HEADS, SIZE).to(dtype).to(self.q.dtype)
        self.new = self.kv[:, :, -queries:].flatten(1, 2).contiguous()
        self.starts = torch.arange(seqs + 1, dtype=torch.int32, device=device) * queries
        self.lengths = self.starts.new_full((seqs,), length)
        self.one = torch.ones(1, device=device)

    def reference(self) -> Tensor:
        mask = self.q.new_ones(self.queries, self.length, dtype=torch.bool)
        mask = mask.tril(self.length - self.queries)
        each = zip(self.q.split(self.queries), *self.kv, strict=True)
        wide = ([x.transpose(0, 1)[None].float() for x in seq] for seq in each)
        return torch.cat([sdpa(*x, mask, enable_gqa=True)[0].transpose(0, 1) for x in wide])

    def native(self, writes: bool, mixed: bool = False) -> Run:
        (caches, table), out = shuffled(self.kv, PAGE), torch.empty_like(self.q)
        (k, v), new, slots = caches.to(self.dtype), list(self.new), table[:, -1] * PAGE + PAGE - 1
        batch = table, self.lengths, self.starts if mixed or self.queries > 1 else None

        def run() -> Tensor:
            if writes:
                ops.write_kv(*new, k, v, slots)
            return ops.paged_attention(self.q, k, v, *batch, out=out)

        return run

    def query_start(self) -> Run:
        return self.native(writes=False, mixed=True)

    def x_split(self) -> Run:
        (caches, table), out = shuffled(self.kv, PAGE), torch.empty_like(self.q)
        k, v = caches.to(self.dtype)
        split = [x.movedim(1, 3).contiguous() for x in (k.unflatten(3, (-1, 16 // k.itemsize)), v)]
        batch = KV_HEADS, SCALE, table, self.lengths, PAGE, self.length, None
        kind = "auto" if self.dtype == self.q.dtype else "fp8", self.one, self.one
        return giving(out, vllm.paged_attention_v1, out, self.q, *split, *batch, *kind)

    def head_major(self) -> Run:
        (caches, table), out = shuffled(self.kv, PAGE), torch.empty_like(self.q)
        caches = caches.transpose(2, 3).contiguous()
        if not out.is_cpu:  # There it is the flash layout on permuted storage.
            batch = self.q, *caches.transpose(2, 3), table, self.lengths
            return partial(ops.paged_attention, *batch, out=out)
        rest = self.starts, self.lengths, SCALE, True, None, -1, -1, table, 0.0, self.one, None
        return giving(out, vllm.cpu_attention_with_kv_cache, self.q, *caches, out, *rest)

    def token_pool_in_runs(self) -> Run:
        return self.token_pool(PAGE)

    def token_pool(self, run: int = 1) -> Run:
        (pools, runs), out = shuffled(self.kv, run), torch.empty_like(self.q)
        pools = pools.flatten(1, 2)
        slots = (runs[..., None] * run + torch.arange(run, device=out.device)).flatten(1).int()
        batch = slots, torch.arange(len(slots), device=out.device), self.lengths.long()
        if self.queries == 1:
            args = *pools, out, *self.new, slots[:, -1].long(), self.one, *batch
            return giving(out, sglang.decode_attention_cpu, self.q, *args, SCALE, 0.0)
        rows = self.starts.diff(), self.starts[:-1], self.queries
        args = *self.new, out, *pools, *batch, *rows
        return giving(out, sglang.extend_attention_cpu, self.q, *args, SCALE, 0.0)

    def packed(self) -> Run:
        rest = self.starts, self.starts, self.length, self.length, True
        return partial(sglang.flash_attn_varlen_func, self.q, *self.kv.flatten(1, 2).clone(), *rest)


def attention(layout: str, seqs: int, length: int, queries: int, device: str) -> Work:
    """A layout beside the native one, which also stores the new keys if the adapter does."""
    dtype = torch.float8_e4m3fn if layout.endswith(" fp8") else torch.bfloat16
    batch = _Batch(seqs, length, queries, dtype, device)
    method = layout.removesuffix(" fp8").replace("-", "_").replace(" ", "_")
    native = partial(batch.native, layout.startswith("token pool") and queries == 1)
    pairs = seqs * queries * (2 * length - queries + 1) // 2
    sizes = batch.kv.numel() * dtype.itemsize, 4 * pairs * HEADS * SIZE
    return Work(batch.reference, {"kernmill": getattr(batch, method), NATIVE: native}, *sizes)


def mla(heads: int, seqs: int, length: int, device: str) -> Work:
    """torch gets contiguous keys, and a sequence's heads as the rows of one."""
    size = LATENT + ROTARY
    q, k = randn(device, seqs, heads, size), randn(device, seqs, length, size)

    def ours() -> Run:
        (cache, table), out = shuffled(k[:, :, None], PAGE), randn(device, seqs, heads, LATENT)
        batch = size**-0.5, table, table.new_full((seqs,), length)
        return giving(out, vllm.mla_decode_kvcache, out, q, cache[:, :, 0], *batch)

    def attend(q: Tensor, k: Tensor, columns: int) -> Tensor:
        return sdpa(q[:, None], k[:, None], k[:, None, :, :columns])[..., :LATENT]

    contenders = {
        "kernmill": ours,
        "torch sdpa": lambda: partial(attend, q, k.clone(), LATENT),
        "torch sdpa, whole keys as values": lambda: partial(attend, q, k.clone(), size),
    }
    flops = 2 * seqs * heads * length * (size + LATENT)
    return Work(lambda: attend(q.float(), k.float(), LATENT), contenders, k.nbytes, flops)
