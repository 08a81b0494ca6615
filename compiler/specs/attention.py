"""Attention over a KV cache: the public op, and the wider form that engines' adapters call."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor

from kernmill.compiler.specs import kv_cache
from kernmill.compiler.specs.indices import checked, expect, positions
from kernmill.compiler.specs.kv_cache import CACHES, SCALE_TENSORS, SCALES
from kernmill.compiler.specs.spec import Inference, Op, Scalar, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.templates.attention import variants

MAX_HEAD_SIZE, MAX_VALUE_SIZE = 576, 512
_SCALE = Scalar("f32", default=lambda sizes: sizes["head_size"] ** -0.5)
_ANNOTATIONS = {"f32": float | None, "i32": int | None, "bool": bool, "int": int}
_RESULTS = {"out": "T[tokens, heads, value_size]", "lse": "f32[tokens, heads]"}
_DYNAMIC = ("tokens", "blocks", "seqs", "pages")
_NEEDS = {
    "table_rows": "block_table",
    "query_counts": "query_start",
    "k_new": "query_start",
    "v_new": "k_new",
}


def attention_rules(call: Inference) -> None:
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
    if (mode := args.get("act_quant")) not in (None, "fp8"):
        raise ArgumentError(f"act_quant: expected None or 'fp8', got {mode!r}")
    if mode and args["k_cache"].dtype != "fp8":
        raise ArgumentError(
            f"k_cache: expected float8_e4m3fn for act_quant='fp8', got {args['k_cache']}"
        )
    for variant in variants.chosen(args, sizes):
        variant.check()


def attention_op(**facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """As `op`. The variants' arguments take the place of the definition's `**options`."""

    def register(definition: Any) -> Op:
        signature, keyword = inspect.signature(definition), inspect.Parameter.KEYWORD_ONLY
        formals = {name: each for name, each in signature.parameters.items() if name != "options"}
        for name, argument in variants.arguments(definition.__name__).items():
            kind: Any = _ANNOTATIONS.get(argument.type, Annotated[Tensor | None, argument.type])
            if argument.type in _ANNOTATIONS and not argument.is_constant:
                kind = Annotated[kind, Scalar(argument.type, argument.positive)]
            formals[name] = inspect.Parameter(
                name, keyword, default=argument.default, annotation=kind
            )
        definition.__signature__ = signature.replace(parameters=[*formals.values()])
        return op(scalars={"scale": _SCALE}, heavy=True, **facts)(definition)

    return register


@attention_op(
    hooks=("score_mod", "mask_mod"),
    results=_RESULTS,
    result_flags={"lse": "return_lse"},
    dynamic=_DYNAMIC,
    rules=attention_rules,
)
def paged_attention(
    q: Annotated[Tensor, "T[tokens, heads, head_size]"],
    k_cache: Annotated[Tensor, CACHES["k_cache"], "pinned"],
    v_cache: Annotated[Tensor | None, CACHES["v_cache"], "pinned"],
    block_table: Annotated[Tensor, "index[seqs, pages]"],
    seq_lens: Annotated[Tensor, "index[seqs]"],
    query_start: Annotated[Tensor | None, "index[seqs+1]"] = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Annotated[Tensor | None, "float[heads]"] = None,
    k_scale: Annotated[float | None, SCALES["k_scale"]] = None,
    v_scale: Annotated[float | None, SCALES["v_scale"]] = None,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
    first_key: Annotated[Tensor | None, "index[seqs]"] = None,
    value_size: int | None = None,
    shared_prefix: Annotated[int | None, Scalar("i32", positive=True)] = None,
    return_lse: bool = False,
    score_mod: Annotated[Callable[..., Tensor] | None, "f32[]"] = None,
    mask_mod: Annotated[Callable[..., Tensor] | None, "bool[]"] = None,
    act_quant: str | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a paged cache, for decode, prefill or a mix of them.

    Sequence s has `seq_lens[s]` keys. Its queries are its last tokens: rows `query_start[s]` up to
    `query_start[s + 1]` of q, or just row s. `window` hides keys that many or more positions before
    the query, and `first_key[s]` those before it. A page of -1 holds no keys, and a row that sees
    none, or is in no sequence, is zero. The scales are those that an fp8 cache was written with.
    If `v_cache` is None, a value is the first `value_size` columns of its key, as in MLA. All
    sequences take their first `shared_prefix` keys from sequence 0's pages, which are read once.
    `score_mod(score, seq, head, q_index, kv_index)` and `mask_mod(seq, head, q_index, kv_index)`
    are as in FlexAttention, and are compiled into the kernel. With fp8 caches, `act_quant="fp8"`
    first rounds q to fp8, with a power of two as the scale of each token's head.
    """
    given = dict(locals())
    return _attention.definition(**given.pop("options"), **given)


def _general_rules(call: Inference) -> None:
    args, sizes = call.args, call.sizes
    attention_rules(call)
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


@attention_op(
    results=_RESULTS,
    result_flags={"lse": "return_lse"},
    dynamic=(*_DYNAMIC, "tables", "starts"),
    rules=_general_rules,
)
def _attention(
    q: Annotated[Tensor, "T[tokens, heads, head_size]"],
    k_cache: Annotated[Tensor, CACHES["k_cache"], "pinned"],
    seq_lens: Annotated[Tensor, "index[seqs]"],
    query_start: Annotated[Tensor | None, "index[starts]"] = None,
    *,
    v_cache: Annotated[Tensor | None, CACHES["v_cache"], "pinned"] = None,
    value_size: int | None = None,
    block_table: Annotated[Tensor | None, "index[tables, pages]"] = None,
    table_rows: Annotated[Tensor | None, "index[seqs]"] = None,
    query_counts: Annotated[Tensor | None, "index[seqs]"] = None,
    k_new: Annotated[Tensor | None, "T[tokens, kv_heads, head_size]"] = None,
    v_new: Annotated[Tensor | None, "T[tokens, kv_heads, value_size]"] = None,
    top_left: bool = False,
    scale: float | None = None,
    sinks: Annotated[Tensor | None, "float[heads]"] = None,
    k_scale: Annotated[float | None, SCALES["k_scale"]] = None,
    v_scale: Annotated[float | None, SCALES["v_scale"]] = None,
    k_scales: Annotated[Tensor | None, SCALE_TENSORS["k_scales"]] = None,
    v_scales: Annotated[Tensor | None, SCALE_TENSORS["v_scales"]] = None,
    first_key: Annotated[Tensor | None, "index[seqs]"] = None,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_attention`, with more ways to find a sequence's queries and keys.

    - Sequence s uses row `table_rows[s]` of the table. With no table, key j is in slot j.
    - With `query_counts`, it owns that many rows of q from `query_start[s]` on.
    - The queries' own keys and values are in `k_new` and `v_new`, and not in the cache.
    - With `top_left`, the queries' positions start at the first key.
    - A causal query also sees `lookahead` later keys.
    """
    (tokens, heads, head_size), (blocks, block_size, kv_heads, _) = q.shape, k_cache.shape
    pages = blocks if block_table is None else block_table.shape[1]
    room = pages * block_size
    seq, rank, count = _owners(tokens, seq_lens, query_start, query_counts)
    row = seq
    if table_rows is not None and block_table is not None:
        row = table_rows[seq].where(seq >= 0, -1)
        row = checked(row, block_table.shape[0], "table_rows", "a row of block_table")
    length = seq_lens[seq].where(row >= 0, 0)
    cached = length if k_new is None else length - count
    fits = expect((length >= 0) & (cached <= room), "seq_lens", "0 to pages * block_size")
    length, cached, first = length.where(fits, 0), cached.where(fits, 0), torch.zeros_like(length)
    if first_key is not None:
        first = first_key[seq].where(length > 0, 0)
        expect((first >= 0) & (first <= length), "first_key", "0 to the sequence's length")

    # From here on, each query has a row of all the keys that there is room for.
    keys = positions(room if k_new is None else room + tokens, q)
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "block_size": block_size}
    options["scale"] = head_size**-0.5 if scale is None else scale
    chosen, groups = [*variants.chosen(options, sizes)], (kv_heads, heads // kv_heads)
    q_index = (rank + (first if top_left else length - count))[:, None, None]
    indices = seq[:, None, None], positions(heads, q).view(*groups, 1), q_index, keys
    mask = ((keys >= first) & (keys < length))[:, None, None]
    for shown in (variant.mask_mod(*indices) for variant in chosen):
        mask = mask if shown is None else mask & shown
    seen = mask[:, 0, 0] if mask.shape[1:3] == (1, 1) else mask.any(2).any(1)  # By any head.
    page, is_new = keys.clamp(max=room - 1) // block_size, keys >= cached
    if (shared := options.get("shared_prefix")) is not None:
        row = row * ((keys >= shared) | (keys >= seq_lens[torch.zeros_like(seq)]))
    block = page if block_table is None else block_table.flatten()[row * pages + page]
    block = checked(block.where(seen & ~is_new, -1), blocks, "block_table", "a block of the cache")
    seen, slots = seen & (is_new | (block >= 0)), block * block_size + keys % block_size
    k, v = k_cache.flatten(0, 1), (k_cache if v_cache is None else v_cache).flatten(0, 1)
    k, v = k[slots].float(), v[..., :value_size][slots].float()
    if k_new is not None:
        v_new = k_new[..., :value_size] if v_new is None else v_new
        own = (positions(tokens, q)[:, None] - rank + keys - cached).clamp(0, tokens - 1)
        k, v = (
            y[own].float().where(is_new[..., None, None], x) for x, y in ((k, k_new), (v, v_new))
        )
    if k_cache.dtype != q.dtype:
        k, v = k * kv_cache.scale_of(k_scale, k_scales), v * kv_cache.scale_of(v_scale, v_scales)

    queries = _in_fp8(q.to(torch.float32)) if options.get("act_quant") else q.float()
    logits = torch.einsum("tgrd,tkgd->tgrk", queries.unflatten(1, groups), k)
    for variant in chosen:
        logits = variant.score_mod(logits, *indices)
    if score_mod := options.get("score_mod"):
        logits = _hooked(score_mod, logits, mask, logits, *indices)
    if mask_mod := options.get("mask_mod"):
        mask = _hooked(mask_mod, mask.expand_as(logits), mask, *indices)
    logits = logits.where(mask & seen[:, None, None], -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.float().view(groups))
    shares = torch.exp(logits - lse[..., None]).where(logits != -math.inf, 0)
    out = torch.einsum("tgrk,tkgd->tgrd", shares, v.where(seen[..., None, None], 0))
    out = out.flatten(1, 2).to(q.dtype)
    return (out, lse.flatten(1)) if return_lse else out


def _in_fp8(q: Tensor) -> Tensor:
    """The scale takes a row's largest magnitude to 128 or more, and below 256."""
    largest = q.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    scale = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 128
    return (q / scale).to(torch.float8_e4m3fn).float() * scale


def _hooked(hook: Callable[..., Tensor], old: Tensor, where: Tensor, *arguments: Tensor) -> Tensor:
    """A hook sees one score at a time, and only those that are still visible."""
    where = where.expand_as(old)
    if not where.any():  # torch.vmap fails on some ops of an empty batch.
        return old
    given = (each.expand_as(old)[where] for each in arguments)
    new = torch.vmap(hook)(*(each if each.is_floating_point() else each.int() for each in given))
    return old.masked_scatter(where, new.to(old.dtype))


def _owners(
    tokens: int, seq_lens: Tensor, query_start: Tensor | None, query_counts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Columns with each query's sequence or -1, its rank among its queries, and their count."""
    token = positions(tokens, seq_lens)[:, None]
    if query_start is None:
        return token, torch.zeros_like(token), torch.ones_like(token)
    seqs = positions(seq_lens.shape[0], seq_lens)
    starts = query_start[seqs]
    ends = query_start[seqs + 1] if query_counts is None else starts + query_counts
    begins = starts == 0 if query_counts is None else starts >= 0
    rises = torch.where(seqs == 0, begins, starts >= ends[seqs - 1]) & (starts <= ends)
    expect(rises & (ends <= tokens), "query_start", "a rise from 0 to at most tokens")
    seq = seqs.where((starts <= token) & (token < ends), -1).amax(1, keepdim=True)
    return seq, token - starts[seq], (ends - starts)[seq]
