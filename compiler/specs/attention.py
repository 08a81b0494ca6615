"""The paged KV cache: writing it, and attending to it."""

import math

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import FP8_MAX

MAX_HEAD_SIZE = 256
_CACHES = {
    "k_cache": "T|fp8[blocks, block_size, kv_heads, head_size]",
    "v_cache": "T|fp8[blocks, block_size, kv_heads, value_size]",
}
_CACHE_SCALES = {"k_scale": Scalar("f32", positive=True), "v_scale": Scalar("f32", positive=True)}


def _cache_rules(call: Inference) -> None:
    dtype, values = call.args["k_cache"].dtype, call.args["v_cache"]
    if values.dtype != dtype:
        raise ArgumentError(f"v_cache: expected dtype {dtype}, like k_cache, got {values}")
    for name in _CACHE_SCALES:
        if call.args[name] is not None and dtype != "fp8":
            raise ArgumentError(f"{name}: expected None, since the caches are {dtype} and not fp8")


def _stored(x: Tensor, cache: Tensor, scale: float | None) -> Tensor:
    if cache.dtype == x.dtype:
        return x
    return (x.float() / (scale or 1)).clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)


@op(
    types={
        "k": "T[tokens, kv_heads, head_size]",
        "v": "T[tokens, kv_heads, value_size]",
        **_CACHES,
        "slots": "index[tokens]",
    },
    dynamic=("tokens", "blocks"),
    scalars=_CACHE_SCALES,
    writes=("k_cache", "v_cache"),
    pinned=("k_cache", "v_cache"),
    rules=_cache_rules,
)
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> None:
    """Store each token's key and value at slot = block * block_size + offset. -1 is padding.

    An fp8 cache holds each value divided by its scale (1 unless given), saturating at 448.
    """
    real, block_size = slots >= 0, k_cache.shape[1]
    place = slots[real] // block_size, slots[real] % block_size
    k_cache[place] = _stored(k[real], k_cache, k_scale)
    v_cache[place] = _stored(v[real], v_cache, v_scale)


def _attention_rules(call: Inference) -> None:
    _cache_rules(call)
    sizes = call.sizes
    if sizes["heads"] % sizes["kv_heads"]:
        raise ArgumentError(
            f"q: expected a multiple of the caches' {sizes['kv_heads']} heads, got {sizes['heads']}"
        )
    if (largest := max(sizes["head_size"], sizes["value_size"])) > MAX_HEAD_SIZE:
        raise UnsupportedError(f"q: expected a head size of at most {MAX_HEAD_SIZE}, got {largest}")
    if call.args["query_start"] is None:
        message = "q: expected {} tokens, one for each sequence unless query_start is given, got {}"
        call.equal(sizes["seqs"], sizes["tokens"], message)


@op(
    types={
        "q": "T[tokens, heads, head_size]",
        **_CACHES,
        "block_table": "index[seqs, pages]",
        "seq_lens": "index[seqs]",
        "query_start": "index[seqs+1]",
        "alibi_slopes": "float[heads]",
        "sinks": "float[heads]",
    },
    results={"out": "T[tokens, heads, value_size]", "lse": "f32[tokens, heads]"},
    result_flags={"lse": "return_lse"},
    dynamic=("tokens", "blocks", "seqs", "pages"),
    scalars={
        "scale": Scalar("f32", default=lambda sizes: sizes["head_size"] ** -0.5),
        "window": Scalar("i32", positive=True),
        "softcap": Scalar("f32", positive=True),
        **_CACHE_SCALES,
    },
    pinned=("k_cache", "v_cache"),
    rules=_attention_rules,
    heavy=True,
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged cache, for decode, prefill or a mix of them.

    Sequence s has `seq_lens[s]` keys. Its queries are its last tokens: rows `query_start[s]` up to
    `query_start[s + 1]` of q, or just row s. `window` hides keys that many or more positions before
    the query. A page of -1 holds no keys, and a row that sees none, or is in no sequence, is zero.
    `k_scale` and `v_scale` are those that an fp8 cache was written with.
    """
    (tokens, heads, head_size), (_, block_size, kv_heads, value_size) = q.shape, v_cache.shape
    out = q.new_zeros(tokens, heads, value_size)
    lse = torch.full((tokens, heads), -math.inf, device=q.device)
    if sinks is not None:
        lse[:] = sinks
    starts = list(range(tokens + 1)) if query_start is None else query_start.tolist()
    for seq, length in enumerate(seq_lens.tolist()):
        rows, keys = slice(starts[seq], starts[seq + 1]), torch.arange(length, device=q.device)
        pages = block_table[seq, keys // block_size]
        keys, pages = keys[pages >= 0], pages[pages >= 0]
        k, v = (
            cache[pages, keys % block_size].float().repeat_interleave(heads // kv_heads, 1)
            for cache in (k_cache, v_cache)
        )
        k, v = k * (k_scale or 1), v * (v_scale or 1)
        logits = torch.einsum("qhd,khd->qhk", q[rows].float(), k)
        logits *= head_size**-0.5 if scale is None else scale
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        ahead = keys - torch.arange(length - len(logits), length, device=q.device)[:, None, None]
        if alibi_slopes is not None:
            logits += alibi_slopes.float()[:, None] * ahead
        if causal:
            logits.masked_fill_(ahead > 0, -math.inf)
        if window is not None:
            logits.masked_fill_(ahead <= -window, -math.inf)
        lse[rows] = torch.logaddexp(lse[rows], logits.logsumexp(-1))
        shares = torch.exp(logits - lse[rows, :, None]).masked_fill(logits == -math.inf, 0)
        out[rows] = torch.einsum("qhk,khd->qhd", shares, v)
    return (out, lse) if return_lse else out
