"""The indexer of sparse attention."""

import math
from typing import Annotated

from torch import Tensor

from kernmill.compiler.specs.indices import checked, expect, positions
from kernmill.compiler.specs.spec import op


@op(dynamic=("tokens", "blocks", "seqs", "pages", "keys"), heavy=True)
def indexer_scores(
    q: Annotated[Tensor, "T[tokens, heads, head_size]"],
    weights: Annotated[Tensor, "float[tokens, heads]"],
    k_cache: Annotated[Tensor, "T|fp8[blocks, block_size, head_size]", "pinned"],
    block_table: Annotated[Tensor, "index[seqs, pages]"],
    seq_ids: Annotated[Tensor, "index[tokens]"],
    lengths: Annotated[Tensor, "index[tokens]"],
    scores: Annotated[Tensor, "f32[tokens, keys]", "written"],
    *,
    k_scales: Annotated[Tensor | None, "f32[blocks, block_size]", "pinned"] = None,
) -> None:
    """Write how much each token wants each key of a paged cache, as in DeepSeek's sparse attention.

    A score is the sum over the heads of `weights * relu(q . k)`, times the key's scale. Token t
    sees the first `lengths[t]` keys of row `seq_ids[t]` of the table, and the others score -inf.
    """
    blocks, block_size, _ = k_cache.shape
    keys = positions(min(scores.shape[1], block_table.shape[1] * block_size), q)
    seq_ids = checked(seq_ids, len(block_table), "seq_ids", "a row of block_table")
    lengths = lengths.where(seq_ids >= 0, 0)[:, None]
    expect(
        (lengths >= 0) & (lengths <= len(keys)),
        "lengths",
        "at most the keys of scores and of the table",
    )
    block = block_table[seq_ids][:, keys // block_size].where(keys < lengths, -1)
    block = checked(block, blocks, "block_table", "a block of the cache")
    slots = block, keys % block_size
    sums = (k_cache[slots].float() @ q.float().mT).relu() @ weights.float()[..., None]
    scale = 1 if k_scales is None else k_scales[slots]
    scores.fill_(-math.inf)[:, : len(keys)] = (sums[..., 0] * scale).where(block >= 0, -math.inf)
