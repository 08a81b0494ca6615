"""Work on engines' cache layouts, for both devices. All is bf16, in shuffled pages of 16.

A contender is a function that makes a call on a fresh copy of its data. kernmill's is the first.
"""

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
    reference: Run
    contenders: dict[str, Callable[[], Run]]
    bytes: int
    flops: int


def _randn(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _shuffled(pages: Tensor, table: Tensor) -> Tensor:
    cache = torch.empty_like(pages)
    cache[table.flatten()] = pages
    return cache


def _split(keys: Tensor, values: Tensor) -> list[Tensor]:
    keys = keys.unflatten(3, (-1, 16 // keys.element_size()))
    return [cache.movedim(1, 3).contiguous() for cache in (keys, values)]


def _giving(result: Tensor, function: Callable[..., Any], *args: Any) -> Run:
    def run() -> Tensor:
        function(*args)
        return result

    return run


def attention(layout: str, seqs: int, length: int, queries: int, device: str) -> Work:
    """An adapter, beside `ops.paged_attention` on the same keys."""
    q, (k, v) = (
        _randn(device, seqs * queries, HEADS, SIZE),
        _randn(device, 2, seqs, length, KV_HEADS, SIZE),
    )
    dtype = torch.float8_e4m3fn if "fp8" in layout else q.dtype
    k, v = k.to(dtype).to(q.dtype), v.to(dtype).to(q.dtype)
    ints = partial(torch.arange, dtype=torch.int32, device=device)
    table = torch.randperm(seqs * length // PAGE, dtype=torch.int32, device=device).view(seqs, -1)
    lengths, starts = ints(seqs) * 0 + length, ints(seqs + 1) * queries
    new = [x[:, -queries:].flatten(0, 1).contiguous() for x in (k, v)]
    one = torch.ones(1, device=device)

    def paged() -> list[Tensor]:
        return [_shuffled(x.view(-1, PAGE, KV_HEADS, SIZE), table).to(dtype) for x in (k, v)]

    def native() -> Run:
        caches, out = paged(), torch.empty_like(q)
        batch = table, lengths, starts if queries > 1 else None
        slots = table[:, -1] * PAGE + PAGE - 1

        def run() -> Tensor:
            if layout == "token pool" and queries == 1:  # As the adapter does.
                ops.write_kv(*new, *caches, slots)
            return ops.paged_attention(q, *caches, *batch, out=out)

        return run

    def ours() -> Run:
        out = torch.empty_like(q)
        if layout == "packed":
            keys = k.flatten(0, 1).clone(), v.flatten(0, 1).clone()
            return partial(
                sglang.flash_attn_varlen_func, q, *keys, starts, starts, length, length, True
            )
        if layout == "head-major":
            caches = [cache.transpose(1, 2).contiguous() for cache in paged()]
            rest = starts, lengths, SCALE, True, None, -1, -1, table, 0.0, one, None
            return _giving(out, vllm.cpu_attention_with_kv_cache, q, *caches, out, *rest)
        if layout != "token pool":
            batch = KV_HEADS, SCALE, table, lengths, PAGE, length, None
            kind = "auto" if dtype == q.dtype else "fp8"
            return _giving(
                out, vllm.paged_attention_v1, out, q, *_split(*paged()), *batch, kind, one, one
            )
        slots = torch.randperm(seqs * length, dtype=torch.int32, device=device).view(seqs, -1)
        pools = [_shuffled(x.flatten(0, 1), slots) for x in (k, v)]
        found = slots, ints(seqs).long(), lengths.long()
        if queries == 1:
            stored = *new, slots[:, -1].long(), one
            return _giving(
                out, sglang.decode_attention_cpu, q, *pools, out, *stored, *found, SCALE, 0.0
            )
        rows = starts.diff(), starts[:-1], queries, SCALE, 0.0
        return _giving(out, sglang.extend_attention_cpu, q, *new, out, *pools, *found, *rows)

    def reference() -> Tensor:
        mask = torch.ones(queries, length, dtype=torch.bool, device=device).tril(length - queries)
        each = zip(q.split(queries), k, v, strict=True)
        wide = ([x.transpose(0, 1)[None].float() for x in one] for one in each)
        return torch.cat([sdpa(*x, mask, enable_gqa=True)[0].transpose(0, 1) for x in wide])

    pairs = seqs * queries * (2 * length - queries + 1) // 2
    read = 2 * k.numel() * dtype.itemsize
    return Work(reference, {"kernmill": ours, NATIVE: native}, read, 4 * pairs * HEADS * SIZE)


def mla(heads: int, seqs: int, length: int, device: str) -> Work:
    """torch gets contiguous keys, and a sequence's heads as the rows of one."""
    size = LATENT + ROTARY
    q, k, scale = _randn(device, seqs, heads, size), _randn(device, seqs, length, size), size**-0.5
    table = torch.randperm(seqs * length // PAGE, dtype=torch.int32, device=device).view(seqs, -1)

    def ours() -> Run:
        out, cache = _randn(device, seqs, heads, LATENT), _shuffled(k.view(-1, PAGE, size), table)
        lengths = table.new_full((seqs,), length)
        return _giving(out, vllm.mla_decode_kvcache, out, q, cache, scale, table, lengths)

    def attend(q: Tensor, k: Tensor, columns: int) -> Tensor:
        return sdpa(q[:, None], k[:, None], k[:, None, :, :columns])[..., :LATENT]

    contenders = {
        "kernmill": ours,
        "torch sdpa": lambda: partial(attend, q, k.clone(), LATENT),
        "torch sdpa, whole keys as values": lambda: partial(attend, q, k.clone(), size),
    }
    flops = 2 * seqs * heads * length * (size + LATENT)
    return Work(lambda: attend(q.float(), k.float(), LATENT), contenders, k.nbytes, flops)


def _write_rows(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = k, v


def _write_fp8(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    k, v = ((x.float() / 0.5).clamp(-448, 448).to(keys.dtype).view(torch.uint8) for x in (k, v))
    _write_rows(k, v, keys.view(torch.uint8), values.view(torch.uint8), slots)


def _write_split(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    keys[slots // PAGE, :, :, slots % PAGE] = k.unflatten(2, (-1, keys.shape[4]))
    values[slots // PAGE, :, :, slots % PAGE] = v


def _write_latent(latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor) -> None:
    cache.flatten(0, 1)[slots] = torch.cat([latent, rotary], 1)


def _peers(make: Callable[[Any], Run], function: Any, device: str) -> dict[str, Callable[[], Run]]:
    peers = {"torch eager": partial(make, function)}
    if device == "cpu":
        peers["torch.compile"] = partial(make, torch.compile(function, dynamic=False))
    return peers


def write(layout: str, tokens: int, device: str) -> Work:
    """A prompt's keys and values. The result is the cache, and the bytes are those in and out."""
    pages = torch.randperm(tokens // PAGE, device=device)
    slots = (pages[:, None] * PAGE + torch.arange(PAGE, device=device)).flatten()
    half, dtype = torch.full((1,), 0.5, device=device), torch.bfloat16
    rows = list(_randn(device, 2, tokens, KV_HEADS, SIZE))
    adapter, function = vllm.reshape_and_cache_flash, _write_rows
    options: tuple[Any, ...] = "auto", half, half
    shapes = [(PAGE, KV_HEADS, SIZE)] * 2
    if layout == "flash fp8":
        function, dtype, options = _write_fp8, torch.float8_e4m3fn, ("fp8", half, half)
    elif layout == "x-split":
        adapter, function = vllm.reshape_and_cache, _write_split
        shapes = [(KV_HEADS, SIZE // 8, PAGE, 8), (KV_HEADS, SIZE, PAGE)]
    elif layout == "mla":
        adapter, function, options = vllm.concat_and_cache_mla, _write_latent, options[:2]  # type: ignore[assignment]
        rows, shapes = (
            [_randn(device, tokens, n) for n in (LATENT, ROTARY)],
            [(PAGE, LATENT + ROTARY)],
        )

    def make(function: Any, *options: Any) -> Run:
        memory = torch.zeros(len(shapes), len(pages), *shapes[0], dtype=dtype, device=device)
        caches = [cache.view(-1, *shape) for cache, shape in zip(memory, shapes, strict=True)]
        if (
            function is not adapter and device == "cpu"
        ):  # Inductor would copy the whole of `memory`.
            caches = [torch.from_dlpack(cache.view(torch.uint8)).view(dtype) for cache in caches]
        result = memory.view(torch.uint8) if dtype.itemsize == 1 else memory
        return _giving(result, function, *(x.clone() for x in rows), *caches, slots, *options)

    contenders = {"kernmill": partial(make, adapter, *options), **_peers(make, function, device)}
    moved = sum(x.numel() for x in rows) * (2 + dtype.itemsize)
    return Work(lambda: make(function)().float(), contenders, moved, 0)


def _merge(out: Tensor, lse: Tensor, x: Tensor, x_lse: Tensor, y: Tensor, y_lse: Tensor) -> None:
    lse.copy_(torch.logaddexp(x_lse, y_lse))
    share = torch.sigmoid(x_lse - y_lse).T[..., None]
    out.copy_(x * share + y * (1 - share))


def merge(tokens: int, device: str) -> Work:
    (x, y), lses = (
        _randn(device, 2, tokens, HEADS, SIZE),
        torch.randn(3, HEADS, tokens, device=device),
    )

    def make(function: Any) -> Run:
        out, (lse, x_lse, y_lse) = torch.empty_like(x), (each.clone() for each in lses)
        return _giving(out, function, out, lse, x.clone(), x_lse, y.clone(), y_lse)

    contenders = {"kernmill": partial(make, vllm.merge_attn_states), **_peers(make, _merge, device)}
    return Work(lambda: make(_merge)().float(), contenders, 3 * x.nbytes + lses.nbytes, 0)


WRITES = ("flash", "flash fp8", "x-split", "mla")
