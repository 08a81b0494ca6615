"""Paged attention, and merging its results."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Args, Calls, Named, case, randn

DECODE = Named("decode", [[1], [700], [17, 0, 130, 64], []])
MIXED = Named(
    "mixed", [[(70, 70)], [(1, 300), (33, 34), (0, 5), (17, 50), (2, 2), (3, 1)], [(5, 600)]]
)
LONG = Named("long", [[(90, 700), (150, 150)]])


def paged_attention(
    dtype: torch.dtype, heads: int, kv_heads: int, size: int, block_size: int,
    batches: Sequence[Any], value_size: int | None = None, index: torch.dtype = torch.int32,
    **options: Any,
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
        args = {
            "q": randn(dtype, sum(queries) + 2 * (mixed and len(batch) > 1), heads, size),
            "k_cache": caches[0],
            "v_cache": caches[1],
            "block_table": table.to(index),
            "seq_lens": torch.tensor(lengths, dtype=index),
        }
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


def _merge_heads_first(dtype: torch.dtype, heads: int, size: int) -> Calls:
    for args in merge_attention(dtype, heads, size):
        yield args | {name: args[name].T.contiguous() for name in ("x_lse", "y_lse")}


SCALES: Args = {"k_scale": 0.7, "v_scale": 3.0}
ALL_OPTIONS: Args = {
    "window": 40,
    "softcap": 2.0,
    "alibi_slopes": ...,
    "sinks": ...,
    "return_lse": True,
}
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
    case(merge_attention, F16, 3, 8),
    case(merge_attention, F32, 3, 100, return_lse=True, strided=True),
    case(_merge_heads_first, BF16, 40, 128),
]
