"""Attention over a KV cache: the public op, and the wider forms that engines' adapters call."""

import math
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.specs import kv_cache
from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError, UnsupportedError

MAX_HEAD_SIZE, MAX_VALUE_SIZE = 576, 512
_SCALE = Scalar("f32", default=lambda sizes: sizes["head_size"] ** -0.5)
_SCALARS = {
    "scale": _SCALE,
    "window": Scalar("i32", positive=True),
    "softcap": Scalar("f32", positive=True),
    **kv_cache.SCALES,
}
_TYPES = {
    "q": "T[tokens, heads, head_size]",
    **kv_cache.CACHES,
    "block_table": "index[seqs, pages]",
    "seq_lens": "index[seqs]",
    "query_start": "index[seqs+1]",
    "alibi_slopes": "float[heads]",
    "sinks": "float[heads]",
    **kv_cache.SCALE_TENSORS,
    "first_key": "index[seqs]",
}
_RESULTS = {"out": "T[tokens, heads, value_size]", "lse": "f32[tokens, heads]"}
_DYNAMIC = ("tokens", "blocks", "seqs", "pages")
_NEEDS = {
    "table_rows": "block_table",
    "query_counts": "query_start",
    "k_new": "query_start",
    "v_new": "k_new",
}


def _attention_rules(call: Inference) -> None:
    args, sizes = call.args, call.sizes
    kv_cache.cache_rules(call)
    if (args["v_cache"] is None) == (args.get("value_size") is None):
        raise ArgumentError("value_size: expected it if and only if v_cache is None")
    if args["v_cache"] is None:
        size = sizes["value_size"] = args["value_size"]
        if type(size) is not int or not 0 < size <= sizes["head_size"]:
            raise ArgumentError(f"value_size: expected 1 to {sizes['head_size']}, got {size!r}")
    if sizes["heads"] % sizes["kv_heads"]:
        raise ArgumentError(
            f"q: expected a multiple of the caches' {sizes['kv_heads']} heads, got {sizes['heads']}"
        )
    if sizes["head_size"] > MAX_HEAD_SIZE or sizes["value_size"] > MAX_VALUE_SIZE:
        raise UnsupportedError(
            f"q: expected a head size of at most {MAX_HEAD_SIZE}, and {MAX_VALUE_SIZE} for values,"
            f" got {sizes['head_size']} and {sizes['value_size']}"
        )
    if args.get("query_start") is None:
        message = "q: expected {} tokens, one for each sequence unless query_start is given, got {}"
        call.equal(sizes["seqs"], sizes["tokens"], message)


@op(
    types=_TYPES,
    results=_RESULTS,
    result_flags={"lse": "return_lse"},
    dynamic=_DYNAMIC,
    scalars=_SCALARS,
    pinned=("k_cache", "v_cache"),
    rules=_attention_rules,
    heavy=True,
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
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
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    first_key: Tensor | None = None,
    value_size: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged cache, for decode, prefill or a mix of them.

    Sequence s has `seq_lens[s]` keys. Its queries are its last tokens: rows `query_start[s]` up to
    `query_start[s + 1]` of q, or just row s. `window` hides keys that many or more positions before
    the query, and `first_key[s]` those before it. A page of -1 holds no keys, and a row that sees
    none, or is in no sequence, is zero. The scales are those that an fp8 cache was written with.
    If `v_cache` is None, a value is the first `value_size` columns of its key, as in MLA.
    """
    return _attention.definition(**locals())


def _general_rules(call: Inference) -> None:
    args, sizes = call.args, call.sizes
    _attention_rules(call)
    for name, needed in _NEEDS.items():
        if args[name] is not None and args[needed] is None:
            raise ArgumentError(f"{name}: expected None without {needed}")
    if args["k_new"] is not None and (args["v_new"] is None) != (args["v_cache"] is None):
        raise ArgumentError("v_new: expected it if and only if there is a v_cache")
    if args["k_new"] is not None and args["k_cache"].dtype != call.dtypes["T"]:
        raise UnsupportedError(f"k_new: expected a cache of its dtype, got {args['k_cache']}")
    if args["query_start"] is not None:
        starts = sizes["seqs"] + int(args["query_counts"] is None)
        call.equal(starts, sizes["starts"], "query_start: expected {} entries, got {}")
    if args["block_table"] is not None and args["table_rows"] is None:
        call.equal(sizes["seqs"], sizes["tables"], "block_table: expected {} rows, got {}")


@op(
    types={
        **_TYPES,
        "block_table": "index[tables, pages]",
        "table_rows": "index[seqs]",
        "query_start": "index[starts]",
        "query_counts": "index[seqs]",
        "k_new": "T[tokens, kv_heads, head_size]",
        "v_new": "T[tokens, kv_heads, value_size]",
    },
    results=_RESULTS,
    result_flags={"lse": "return_lse"},
    dynamic=(*_DYNAMIC, "tables", "starts"),
    scalars={**_SCALARS, "lookahead": Scalar("i32", positive=True)},
    pinned=("k_cache", "v_cache"),
    rules=_general_rules,
    heavy=True,
)
def _attention(
    q: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    query_start: Tensor | None = None,
    *,
    v_cache: Tensor | None = None,
    value_size: int | None = None,
    block_table: Tensor | None = None,
    table_rows: Tensor | None = None,
    query_counts: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    top_left: bool = False,
    lookahead: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    first_key: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_attention`, with more ways to find a sequence's queries and keys.

    - Sequence s uses row `table_rows[s]` of the table. With no table, key j is in slot j.
    - With `query_counts`, it owns that many rows of q from `query_start[s]` on.
    - The queries' own keys and values are in `k_new` and `v_new`, and not in the cache.
    - With `top_left`, the queries' positions start at the first key.
    - A causal query also sees `lookahead` later keys.
    """
    (tokens, heads, head_size), (blocks, block_size, kv_heads, _) = q.shape, k_cache.shape
    if v_cache is None:
        v_cache, v_new = (k if k is None else k[..., :value_size] for k in (k_cache, k_new))
    assert v_cache is not None
    out = q.new_zeros(tokens, heads, v_cache.shape[3])
    lse = torch.full((tokens, heads), -math.inf, device=q.device)
    if sinks is not None:
        lse[:] = sinks
    starts = list(range(tokens + 1)) if query_start is None else query_start.tolist()
    for seq, length in enumerate(seq_lens.tolist()):
        count = starts[seq + 1] - starts[seq] if query_counts is None else int(query_counts[seq])
        rows, row = slice(starts[seq], starts[seq] + count), _entry(table_rows, seq, seq)
        if row < 0:
            continue
        table = torch.arange(blocks, device=q.device) if block_table is None else block_table[row]
        first, cached = _entry(first_key, seq, 0), length - count * (k_new is not None)
        keys = torch.arange(first, length, device=q.device)
        old, new = keys[keys < cached], keys[keys >= cached]
        old = old[table[old // block_size] >= 0]
        k, v = (c[table[old // block_size], old % block_size].float() for c in (k_cache, v_cache))
        if k_new is not None and v_new is not None:
            k, v = (torch.cat([x, y[rows][new - cached]]) for x, y in ((k, k_new), (v, v_new)))
        k, v = k * kv_cache.scale_of(k_scale, k_scales), v * kv_cache.scale_of(v_scale, v_scales)
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        logits = torch.einsum("qhd,khd->qhk", q[rows].float(), k)
        logits *= head_size**-0.5 if scale is None else scale
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        positions = torch.arange(count, device=q.device) + (first if top_left else length - count)
        ahead = torch.cat([old, new]) - positions[:, None, None]
        if alibi_slopes is not None:
            logits += alibi_slopes.float()[:, None] * ahead
        if causal:
            logits.masked_fill_(ahead > (lookahead or 0), -math.inf)
        if window is not None:
            logits.masked_fill_(ahead <= -window, -math.inf)
        lse[rows] = torch.logaddexp(lse[rows], logits.logsumexp(-1))
        shares = torch.exp(logits - lse[rows, :, None]).masked_fill(logits == -math.inf, 0)
        out[rows] = torch.einsum("qhk,khd->qhd", shares, v)
    return (out, lse) if return_lse else out


def _entry(indices: Tensor | None, seq: int, default: int) -> int:
    return default if indices is None else int(indices[seq])


def _split_rules(call: Inference) -> None:
    kv_cache.split_rules(call)
    call.sizes["value_size"] = call.sizes["head_size"]
    _attention_rules(call)
    if call.args["sparse_stride"] > 1 and min(call.args["sparse_block"] - 1, call.args["rank"]) < 0:
        raise ArgumentError("expected a sparse block of 1 or more keys, and a rank of 0 or more")


@op(
    types={
        **{name: _TYPES[name] for name in ("q", "block_table", "seq_lens", "alibi_slopes")},
        **kv_cache.SPLIT_CACHES,
        **kv_cache.SCALE_TENSORS,
    },
    results={"out": _RESULTS["out"]},
    dynamic=_DYNAMIC,
    scalars={"scale": _SCALE},
    pinned=("k_cache", "v_cache"),
    rules=_split_rules,
    heavy=True,
)
def _split_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    piece: int,
    *,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    sparse_stride: int = 0,
    sparse_block: int = 0,
    sparse_local: int = 0,
    sparse_step: int = 0,
    rank: int = 0,
) -> Tensor:
    """Decode on the x-split layout.

    If `sparse_stride` is above 1, a head sees only some blocks of `sparse_block` keys: the last
    `sparse_local`, and one in each stride. Which one moves by `sparse_step` from head to head, or
    if that is negative, from KV head to KV head. `rank` such sets of heads come before these.
    """
    keys, values = kv_cache.unsplit(k_cache, v_cache, q.shape[2], piece)
    heads, (_, block_size, kv_heads, _) = q.shape[1], values.shape
    keys, out = keys.flatten(3), torch.empty_like(q)
    options: dict[str, Any] = {"scale": scale, "k_scales": k_scales, "v_scales": v_scales}
    for head in range(heads):
        table = block_table
        if sparse_stride > 1:
            number = rank * heads + head
            number //= heads // kv_heads if sparse_step < 0 else 1
            block = torch.arange(table.shape[1], device=q.device) * block_size // sparse_block
            is_local = block > (seq_lens[:, None] - 1) // sparse_block - sparse_local
            is_strided = (block + number * abs(sparse_step) + 1) % sparse_stride == 0
            table = table.where(is_local | is_strided, -1)
        out[:, head] = paged_attention.definition(
            q, keys, values, table, seq_lens, alibi_slopes=alibi_slopes, **options
        )[:, head]
    return out
