"""The indexer of sparse attention."""

import numpy as np

from kernmill._conformance.reference.common import Array


def indexer_scores(
    q: Array, weights: Array, k_cache: Array, block_table: Array, seq_ids: Array, lengths: Array,
    scores: Array, k_scales: Array = None,
) -> None:  # fmt: skip
    block_size = k_cache.shape[1]
    scores[:] = -np.inf
    for token, (seq, length) in enumerate(zip(seq_ids, lengths, strict=True)):
        for key in range(length if seq >= 0 else 0):
            if (block := block_table[seq, key // block_size]) >= 0:
                scale = 1 if k_scales is None else k_scales[block, key % block_size]
                products = q[token] @ k_cache[block, key % block_size]
                scores[token, key] = scale * weights[token] @ np.maximum(products, 0)
