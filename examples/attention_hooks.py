"""Variants of attention, as options for `ops.paged_attention`.

    ops.paged_attention(q, k_cache, v_cache, block_table, seq_lens, starts, **chunked(8192))

Each hook sees one score. `q_index` and `kv_index` are positions in the sequence `seq`.
"""

from typing import Any

from torch import Tensor


def prefix_lm(prefix_lens: Tensor) -> dict[str, Any]:
    """Every token sees all of its sequence's prefix, as in PaliGemma."""

    def mask_mod(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        return (kv_index <= q_index) | (kv_index < prefix_lens[seq])

    return {"mask_mod": mask_mod, "causal": False}


def packed_documents(documents: Tensor) -> dict[str, Any]:
    """`documents[seq, position]` numbers the document that a token belongs to."""

    def mask_mod(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        return documents[seq, q_index] == documents[seq, kv_index]

    return {"mask_mod": mask_mod}


def chunked(size: int) -> dict[str, Any]:
    """As in Llama 4. The window hides nothing more, but spares the mask the earlier keys."""

    def mask_mod(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        return q_index // size == kv_index // size

    return {"mask_mod": mask_mod, "window": size}


def speculation_tree(ancestors: Tensor, accepted: Tensor) -> dict[str, Any]:
    """Drafts follow `accepted[seq]` tokens. Draft i sees draft j where `ancestors[i, j]`."""

    def mask_mod(seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        query, key = q_index - accepted[seq], kv_index - accepted[seq]
        return (key < 0) | ancestors[query.clamp(min=0), key.clamp(min=0)]

    return {"mask_mod": mask_mod}


def relative_bias(bias: Tensor) -> dict[str, Any]:
    """`bias[head, distance]` is added to a score. Its last column serves all greater distances."""
    farthest = bias.shape[1] - 1

    def score_mod(
        score: Tensor, seq: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor
    ) -> Tensor:
        return score + bias[head, (q_index - kv_index).clamp(max=farthest)]

    return {"score_mod": score_mod}
