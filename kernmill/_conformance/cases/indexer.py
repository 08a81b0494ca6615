"""The indexer of sparse attention."""

import torch

from kernmill._conformance.cases import attention
from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn


def indexer_scores(
    dtype: torch.dtype, heads: int, size: int, block_size: int, fp8: bool = False
) -> Calls:
    batches = [[(1, 1100)], [(1, 300), (0, 5), (17, 50), (2, 2)], []]
    options: Args = {"k_scale": 1.0} if fp8 else {}
    for args in attention.paged_attention(dtype, heads, 1, size, block_size, batches, **options):
        q, cache, seq_lens = args["q"], args["k_cache"][:, :, 0], args["seq_lens"]
        ends, tokens = args.get("query_start", torch.zeros(1))[1:].long(), torch.arange(len(q))
        seq_ids = torch.bucketize(tokens, ends, right=True)
        seq_ids[seq_ids == len(ends)] = -1
        yield {
            "q": q,
            "weights": randn(F32, len(q), heads),
            "k_cache": cache,
            "block_table": args["block_table"],
            "seq_ids": seq_ids.int(),
            "lengths": (seq_lens - ends)[seq_ids] + tokens + 1,
            "scores": torch.ones(len(q), 9 + max(seq_lens.tolist(), default=0)),
            "k_scales": torch.rand(cache.shape[:2]) if fp8 else None,
        }


CASES = [
    case(indexer_scores, BF16, 64, 128, 64, fp8=True, bound=1e-5),
    case(indexer_scores, F16, 19, 44, 3, strided=True, portable=True, bound=1e-5),
    case(indexer_scores, F32, 4, 16, 16),
]
