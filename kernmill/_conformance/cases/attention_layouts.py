"""Attention on engines' layouts: x-split pages, token pools, packed keys and MLA."""

from typing import Any

import torch

from kernmill._conformance.cases.attention import DECODE, MIXED, paged_attention
from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Args, Calls, Named, case, randn
from kernmill._conformance.measure import IDENTICAL

SPARSE: Args = {"sparse_stride": 3, "sparse_block": 32, "sparse_local": 2, "rank": 1}
EXTEND = Named(
    "extend", [[(1, 2), (17, 18), (0, 3), (33, 34), (1, 34), (17, 50), (33, 66)], [(70, 400)]]
)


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
        args |= {"k_cache": keys.flatten(2), "v_cache": values.flatten(2), "piece": keys.shape[4]}
        if cached:
            args |= {"k_scales": torch.rand(kv_heads) + 0.5, "v_scales": torch.tensor([3.0])}
        yield args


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


def _vertical_slash(_: torch.dtype, causal: bool, counted: bool = False) -> Calls:
    """Blocks are four by four."""
    for q_lens, kv_lens, columns, diagonals in (
        ([37, 9], [37, 30], 7, 6),
        ([3], [90], 1, 1),
        ([], [], 2, 2),
    ):
        seqs, heads, rows = len(q_lens), 5, 10
        order = torch.rand(2, seqs, heads, 60).argsort().int()
        lists = {
            "block_count": (),
            "block_offset": [diagonals],
            "column_count": (),
            "column_index": [columns],
        }
        args = {
            name: torch.full((seqs, heads, rows, *more), -7).int() for name, more in lists.items()
        }
        args |= {"q_lens": torch.tensor(q_lens).int(), "kv_lens": torch.tensor(kv_lens).int()}
        args["verticals"] = order[0, ..., :columns].sort().values
        args["slashes"] = order[1, ..., :diagonals].sort(descending=True).values
        if counted:
            args["vertical_counts"] = torch.randint(columns + 1, (heads,)).int()
            args["slash_counts"] = torch.randint(diagonals, (heads,)).int() + 1
        yield args | {"height": 4, "width": 4, "causal": causal}


CASES = [
    case(_split_attention, BF16, 8, 2, 128, 16),
    case(
        _split_attention, F16, 7, 1, 120, 8, alibi_slopes=..., **SPARSE, sparse_step=1, strided=True
    ),
    case(_split_attention, BF16, 18, 2, 80, 32, E4M3, **SPARSE, sparse_step=-2, portable=True),
    case(_split_attention, F32, 2, 2, 36, 16),
    case(_attention, BF16, "pooled", 16, 1, 576, 1, DECODE, latent=512),
    case(_attention, F16, "paged", 40, 1, 576, 16, DECODE, latent=512, return_lse=True),
    case(_attention, BF16, "extending", 4, 1, 64, 1, EXTEND, softcap=2.0, portable=True),
    case(_attention, F16, "extending", 3, 1, 576, 1, EXTEND, latent=512, strided=True),
    case(_attention, BF16, "packed", 4, 2, 72, 1, MIXED, value_size=40, top_left=True),
    case(_attention, F16, "paged", 4, 2, 64, 16, MIXED, lookahead=20, window=9),
    case(_vertical_slash, F32, True, strided=True, bound=IDENTICAL),
    case(_vertical_slash, F32, False, counted=True, bound=IDENTICAL),
]
