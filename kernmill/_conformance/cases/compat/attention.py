"""Attention on vLLM's layouts, and the lists of keys that its sparse attention takes."""

from typing import Any

import torch

from kernmill._conformance.cases.attention import DECODE, merge_attention, paged_attention
from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Args, Calls, case
from kernmill._conformance.cases.compat import unwritten
from kernmill._conformance.measure import IDENTICAL

SPARSE: Args = {"sparse_stride": 3, "sparse_block": 32, "sparse_local": 2, "rank": 1}


def to_split(k_cache: torch.Tensor, v_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's five and four axes."""
    keys = k_cache.unflatten(3, (-1, 16 // k_cache.element_size())).movedim(1, 3)
    return keys.contiguous(), v_cache.movedim(1, 3).contiguous()


def _split_attention(
    dtype: torch.dtype, heads: int, kv_heads: int, size: int, block_size: int,
    cached: torch.dtype | None = None, **options: Any,
) -> Calls:  # fmt: skip
    for args in paged_attention(dtype, heads, kv_heads, size, block_size, DECODE, **options):
        keys, values = to_split(*(args[n].to(cached or dtype) for n in ("k_cache", "v_cache")))
        args |= {"k_cache": keys.flatten(2), "v_cache": values.flatten(2), "chunk": keys.shape[4]}
        if cached:
            args |= {"k_scales": torch.rand(kv_heads) + 0.5, "v_scales": torch.tensor([3.0])}
        yield args


def _vertical_slash(_: torch.dtype, causal: bool, counted: bool = False) -> Calls:
    """Blocks are four by four."""
    for q_lens, kv_lens, columns, diagonals in (
        ([37, 9], [37, 30], 7, 6),
        ([3], [90], 1, 1),
        ([], [], 2, 2),
    ):
        seqs, heads, rows = len(q_lens), 5, 10
        order = torch.rand(2, seqs, heads, 60).argsort().int()
        sizes = {"seqs": seqs, "heads": heads, "columns": columns, "most_blocks": diagonals}
        args = unwritten("_vertical_slash", "i32", rows=rows, **sizes)
        args |= {"q_lens": torch.tensor(q_lens).int(), "kv_lens": torch.tensor(kv_lens).int()}
        args["verticals"] = order[0, ..., :columns].sort().values
        args["slashes"] = order[1, ..., :diagonals].sort(descending=True).values
        if counted:
            args["vertical_counts"] = torch.randint(columns + 1, (heads,)).int()
            args["slash_counts"] = torch.randint(diagonals, (heads,)).int() + 1
        yield args | {"height": 4, "width": 4, "causal": causal}


def _merge_heads_first(dtype: torch.dtype, heads: int, size: int) -> Calls:
    for args in merge_attention(dtype, heads, size):
        yield args | {name: args[name].T.contiguous() for name in ("x_lse", "y_lse")}


CASES = [
    case(_split_attention, BF16, 8, 2, 128, 16),
    case(
        _split_attention, F16, 7, 1, 120, 8, alibi_slopes=..., **SPARSE, sparse_step=1, strided=True
    ),
    case(_split_attention, BF16, 18, 2, 80, 32, E4M3, **SPARSE, sparse_step=-2, portable=True),
    case(_split_attention, F32, 2, 2, 36, 16),
    case(_vertical_slash, F32, True, strided=True, bound=IDENTICAL),
    case(_vertical_slash, F32, False, counted=True, bound=IDENTICAL),
    case(_merge_heads_first, BF16, 40, 128),
]
