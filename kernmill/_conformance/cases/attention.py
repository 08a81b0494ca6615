"""Attention on pages, token pools and packed keys, and merging its results."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Args, Calls, Named, case, randn

DECODE = Named("decode", [[1], [700], [17, 0, 130, 64], []])
MIXED = Named(
    "mixed", [[(70, 70)], [(1, 300), (33, 34), (0, 5), (17, 50), (2, 2), (3, 1)], [(5, 600)]]
)
EXTEND = Named(
    "extend", [[(1, 2), (17, 18), (0, 3), (33, 34), (1, 34), (17, 50), (33, 66)], [(70, 400)]]
)
LONG = Named("long", [[(90, 700), (150, 150)]])
# Queries after, across and within a prefix of 70 keys; and a first sequence that is shorter.
SHARING = Named("sharing", [[(1, 600), (3, 72), (9, 75), (2, 30), (0, 90)], [(1, 50), (4, 99)]])
SHARING_DECODE = Named("decode", [[90, 700, 0, 70, 69], []])


def paged_attention(
    dtype: torch.dtype, heads: int, kv_heads: int, size: int, block_size: int,
    batches: Sequence[Any], value_size: int | None = None, index: torch.dtype = torch.int32,
    latent: int | None = None, **options: Any,
) -> Calls:  # fmt: skip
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
        args: Args = {
            "q": randn(dtype, sum(queries) + 2 * (mixed and len(batch) > 1), heads, size),
            "k_cache": caches[0],
            "v_cache": caches[1],
            "block_table": table.to(index),
            "seq_lens": torch.tensor(lengths, dtype=index),
        }
        if latent:
            args |= {"v_cache": None, "value_size": latent}
        if mixed:
            args["query_start"] = torch.tensor([0, *itertools.accumulate(queries)], dtype=index)
        per_head = {"alibi_slopes": torch.rand(heads) / 8, "sinks": randn(dtype, heads, scale=3)}
        per_head["first_key"] = (args["seq_lens"] * 2 // 3).clamp(max=37)
        yield args | {name: per_head.get(name, value) for name, value in options.items()}


def merge_attention(dtype: torch.dtype, heads: int, size: int, **options: Any) -> Calls:
    """An empty side's values are NaN."""
    for tokens in (5, 1, 0):
        (x, y), (x_lse, y_lse) = (
            randn(dtype, 2, tokens, heads, size),
            3 * torch.randn(2, tokens, heads),
        )
        x_lse[1:3, 0], y_lse[2:4, 0], x_lse[4:, 1], y_lse[4:, 2] = (
            -math.inf,
            math.inf,
            200,
            -math.inf,
        )
        x[1:2, 0], y[2:4, 0] = math.nan, math.nan
        yield {"x": x, "x_lse": x_lse, "y": y, "y_lse": y_lse, **options}


def _scattered(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
    """By a hash, it hides some tiles whole, shows some whole, and shows parts of the others."""
    kind = ((q_index // 48 * 31 + kv_index // 128) * 7919 + seq * 13 + head // 2) % 101 % 3
    return (kind == 1) | ((kind == 2) & ((q_index * 17 + kv_index * kv_index) % 5 < 3))


def _capped(score: Tensor, seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
    return 3 * torch.tanh(score / 3) + (kv_index - q_index) / (40.0 + head)


HOOKS: Args = {"mask_mod": _scattered, "score_mod": _capped}
SCALES: Args = {"k_scale": 0.7, "v_scale": 3.0}
IN_FP8: Args = SCALES | {"act_quant": "fp8"}
ALL_OPTIONS: Args = {
    "window": 40,
    "softcap": 2.0,
    "alibi_slopes": ...,
    "sinks": ...,
    "return_lse": True,
}


def _pooled(args: Args) -> None:
    """The table's rows in another order, among spare ones."""
    table = args["block_table"]
    args["table_rows"] = torch.randperm(len(table) + 2)[: len(table)]
    args["block_table"] = table.new_full((len(table) + 2, table.shape[1]), 2**30)
    args["block_table"][args["table_rows"]] = table


def _extending(args: Args) -> None:
    """A spare row before each sequence's queries, whose keys the table does not list."""
    counts = args["query_counts"] = args["query_start"].diff()
    args["query_start"] = args["query_start"][:-1] + torch.arange(1, len(counts) + 1).int()
    tokens = len(args["q"]) + len(counts)
    for name, like in (("q", "q"), ("k_new", "k_cache"), ("v_new", "v_cache")):
        args[name] = randn(args["q"].dtype, tokens, *args[like].shape[-2:])
    for seq, prefix in enumerate(args["seq_lens"] - counts):
        args["block_table"][seq, prefix:] = 2**30
    _pooled(args)


def _packed(args: Args) -> None:
    """Each sequence's keys follow the last one's."""
    ends = args["seq_lens"].cumsum(0).int()
    args |= {"first_key": ends - args["seq_lens"], "seq_lens": ends, "block_table": None}
    for name in ("k_cache", "v_cache"):
        args[name] = randn(args["q"].dtype, int(ends[-1]), *args[name].shape[1:])


def _attention(
    dtype: torch.dtype, form: str, *shape: Any, latent: int | None = None, **options: Any
) -> Calls:
    for args in paged_attention(dtype, *shape, **options):
        {"pooled": _pooled, "extending": _extending, "packed": _packed, "paged": len}[form](args)
        yield args | ({"v_cache": None, "v_new": None, "value_size": latent} if latent else {})


CASES = [
    case(paged_attention, F32, 9, 3, 64, 16, DECODE, portable=True),
    case(paged_attention, F32, 4, 1, 40, 7, MIXED, **ALL_OPTIONS, portable=True),
    case(paged_attention, F32, 7, 1, 72, 1, DECODE, **ALL_OPTIONS),
    case(paged_attention, BF16, 8, 2, 128, 16, DECODE, return_lse=True),
    case(paged_attention, BF16, 4, 1, 128, 16, MIXED, scale=0.2),
    case(paged_attention, F16, 7, 1, 100, 5, DECODE, strided=True, portable=True, **ALL_OPTIONS),
    case(paged_attention, F16, 5, 1, 72, 32, MIXED, strided=True, index=torch.int64, **ALL_OPTIONS),
    case(paged_attention, BF16, 20, 1, 256, 16, DECODE),
    case(paged_attention, F16, 2, 2, 256, 128, MIXED, causal=False, return_lse=True),
    case(paged_attention, BF16, 6, 2, 192, 16, DECODE, value_size=128, window=300, first_key=...),
    case(paged_attention, F16, 2, 1, 24, 16, MIXED, value_size=56, first_key=...),
    case(paged_attention, BF16, 3, 1, 192, 8, LONG, value_size=128, window=333),
    case(paged_attention, F16, 4, 2, 64, 16, LONG, return_lse=True),
    case(paged_attention, BF16, 8, 2, 128, 16, DECODE, **SCALES, return_lse=True, portable=True),
    case(paged_attention, F16, 3, 1, 72, 5, MIXED, value_size=40, **SCALES, strided=True),
    case(paged_attention, F32, 4, 2, 48, 16, MIXED, **SCALES),
    case(paged_attention, BF16, 2, 1, 320, 16, MIXED, value_size=264, **SCALES),
    case(paged_attention, BF16, 4, 1, 128, 16, LONG, **SCALES),
    case(paged_attention, BF16, 8, 2, 64, 16, SHARING_DECODE, shared_prefix=70, portable=True),
    case(paged_attention, F16, 3, 1, 44, 8, SHARING, shared_prefix=70, sinks=..., softcap=2.0),
    case(paged_attention, BF16, 2, 1, 64, 16, SHARING, shared_prefix=70, window=40),
    case(paged_attention, BF16, 8, 2, 128, 16, DECODE, **IN_FP8, portable=True),
    case(paged_attention, F16, 3, 1, 72, 5, LONG, value_size=40, **IN_FP8, strided=True),
    case(paged_attention, BF16, 20, 1, 576, 16, MIXED, latent=512, **IN_FP8),
    case(paged_attention, BF16, 4, 2, 64, 16, LONG, **HOOKS, portable=True),
    case(paged_attention, F16, 4, 1, 64, 16, DECODE, mask_mod=_scattered, first_key=...),
    case(merge_attention, F16, 3, 8),
    case(merge_attention, F32, 3, 100, return_lse=True, strided=True),
    case(_attention, BF16, "pooled", 16, 1, 576, 1, DECODE, latent=512),
    case(_attention, F16, "paged", 40, 1, 576, 16, DECODE, latent=512, return_lse=True),
    case(_attention, BF16, "paged", 24, 1, 576, 16, SHARING, latent=512, **SCALES),
    case(_attention, BF16, "extending", 4, 1, 64, 1, EXTEND, softcap=2.0, portable=True),
    case(_attention, F16, "extending", 3, 1, 576, 1, EXTEND, latent=512, strided=True),
    case(_attention, BF16, "packed", 4, 2, 72, 1, MIXED, value_size=40, top_left=True),
    case(_attention, F16, "paged", 4, 2, 64, 16, MIXED, lookahead=20, window=9),
]
