"""Paged attention, and merging its results."""

import numpy as np

from kernmill._conformance.reference.common import Array


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array,
    query_start: Array = None, scale: float | None = None, causal: bool = True,
    window: int | None = None, softcap: float | None = None, alibi_slopes: Array = None,
    sinks: Array = None, k_scale: float = 1, v_scale: float = 1, first_key: Array = None,
    value_size: int | None = None, return_lse: bool = False, table_rows: Array = None,
    query_counts: Array = None, k_new: Array = None, v_new: Array = None, top_left: bool = False,
    lookahead: int = 0, shared_prefix: int = 0,
) -> Array | tuple[Array, ...]:  # fmt: skip
    """It has the further options of `_attention` too."""
    (tokens, heads, size), (_, block_size, kv_heads, _) = q.shape, k_cache.shape
    if value_size:
        v_cache, v_new = (k if k is None else k[..., :value_size] for k in (k_cache, k_new))
    out, lse = np.zeros((tokens, heads, v_cache.shape[3])), np.full((tokens, heads), -np.inf)
    if sinks is not None:
        lse[:] = sinks
    starts = np.arange(tokens + 1) if query_start is None else query_start
    for seq, count in enumerate(np.diff(starts) if query_counts is None else query_counts):
        length, first = seq_lens[seq], 0 if first_key is None else first_key[seq]
        row = seq if table_rows is None else table_rows[seq]
        cached = length if k_new is None else length - count
        for rank in range(count if row != -1 else 0):
            token, position = starts[seq] + rank, rank + (first if top_left else length - count)
            end = min(position + 1 + lookahead, length) if causal else length
            keys = np.arange(max(first, 0, position - window + 1 if window else 0), end)
            old, new = keys[keys < cached], keys[keys >= cached]
            pages = old // block_size
            rows = np.where(old < min(shared_prefix, seq_lens[0]), 0, row)
            pages = pages if block_table is None else block_table[rows, pages]
            pages, old = pages[pages >= 0], old[pages >= 0]
            k, v = k_cache[pages, old % block_size], v_cache[pages, old % block_size]
            if len(new):
                own = starts[seq] + new - cached
                k, v = np.concatenate([k, k_new[own]]), np.concatenate([v, v_new[own]])
            ahead = np.concatenate([old, new]) - position
            for head in range(heads if len(ahead) else 0):
                shared = head // (heads // kv_heads)
                z = k[:, shared] @ q[token, head] * k_scale * (scale or size**-0.5)
                z = softcap * np.tanh(z / softcap) if softcap else z
                z = z if alibi_slopes is None else z + alibi_slopes[head] * ahead
                lse[token, head] = np.logaddexp.reduce(z, initial=lse[token, head])
                out[token, head] = np.exp(z - lse[token, head]) @ v[:, shared] * v_scale
    return (out, lse) if return_lse else out


_attention = paged_attention


def merge_attention(
    x: Array, x_lse: Array, y: Array, y_lse: Array, return_lse: bool = False
) -> Array | tuple[Array, ...]:
    out, lse = x.copy(), np.full(x_lse.shape, -np.inf)
    for row in np.ndindex(lse.shape):
        both = (x[row], x_lse[row]), (y[row], y_lse[row])
        sides = [(z, own) for z, own in both if not np.isinf(own)]
        if sides:
            lse[row] = np.logaddexp.reduce([own for _, own in sides])
            out[row] = sum(z * np.exp(own - lse[row]) for z, own in sides)
    return (out, lse) if return_lse else out
