"""Paged attention, and merging its results."""

import numpy as np

from kernmill._conformance.reference.common import Array


def paged_attention(
    q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array,
    query_start: Array = None, scale: float | None = None, causal: bool = True,
    window: int | None = None, softcap: float | None = None, alibi_slopes: Array = None,
    sinks: Array = None, k_scale: float = 1, v_scale: float = 1,
    first_key: Array = None, return_lse: bool = False,
) -> Array | tuple[Array, ...]:  # fmt: skip
    (tokens, heads, size), (_, block_size, kv_heads, value_size) = q.shape, v_cache.shape
    out, lse = np.zeros((tokens, heads, value_size)), np.full((tokens, heads), -np.inf)
    if sinks is not None:
        lse[:] = sinks
    starts = np.arange(tokens + 1) if query_start is None else query_start
    for seq, length in enumerate(seq_lens):
        for token in range(starts[seq], starts[seq + 1]):
            position = length - (starts[seq + 1] - token)
            keys = np.arange(
                max(0, position - window + 1) if window else 0, position + 1 if causal else length
            )
            keys = keys if first_key is None else keys[keys >= first_key[seq]]
            keys = keys[block_table[seq, keys // block_size] >= 0]
            place = block_table[seq, keys // block_size], keys % block_size
            k, v = k_cache[place] * k_scale, v_cache[place] * v_scale
            for head in range(heads if len(keys) else 0):
                shared = head // (heads // kv_heads)
                z = k[:, shared] @ q[token, head] * (scale or size**-0.5)
                z = softcap * np.tanh(z / softcap) if softcap else z
                z = z if alibi_slopes is None else z + alibi_slopes[head] * (keys - position)
                lse[token, head] = np.logaddexp.reduce([lse[token, head], *z])
                out[token, head] = np.exp(z - lse[token, head]) @ v[:, shared]
    return (out, lse) if return_lse else out


def _attend_masked(
    q: Array, k: Array, v: Array, bias: Array, scale: float | None = None,
    softcap: float | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The rows and their LSEs. `bias` is [queries, heads, keys], with -inf for hidden ones."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    z = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[2] ** -0.5)
    z = (softcap * np.tanh(z / softcap) if softcap else z) + bias
    lse = np.logaddexp.reduce(z, axis=2, initial=-np.inf)
    return np.einsum("qhk,khd->qhd", np.exp(z - np.nan_to_num(lse)[..., None]), v), lse


def _attention(
    q: Array, k_cache: Array, v_cache: Array, block_table: Array, seq_lens: Array,
    query_start: Array = None, value_size: int | None = None,
    table_rows: Array = None, query_counts: Array = None, k_new: Array = None,
    v_new: Array = None, first_key: Array = None, top_left: bool = False,
    lookahead: int = 0, window: float = np.inf, softcap: float | None = None,
    causal: bool = True, return_lse: bool = False, scale: float | None = None,
    k_scale: float = 1, v_scale: float = 1,
) -> Array | tuple[Array, ...]:  # fmt: skip
    size, block_size = value_size or v_cache.shape[3], k_cache.shape[1]
    out, lse = np.zeros((*q.shape[:2], size)), np.full(q.shape[:2], -np.inf)
    starts = np.arange(len(q) + 1) if query_start is None else query_start
    for seq, count in enumerate(np.diff(starts) if query_counts is None else query_counts):
        rows, first = starts[seq] + np.arange(count), 0 if first_key is None else first_key[seq]
        row = seq if table_rows is None else table_rows[seq]
        if not count or row == -1:
            continue
        keys = np.arange(seq_lens[seq] - first)
        fresh = rows[max(count - len(keys), 0) :] if k_new is not None else []
        pages = (first + keys[: len(keys) - len(fresh)]) // block_size
        if block_table is not None:
            pages = block_table[row, pages]
        positions = np.arange(count) + (0 if top_left else len(keys) - count)
        place = pages[pages >= 0], ((first + keys[: len(pages)]) % block_size)[pages >= 0]
        keys = np.delete(keys, np.flatnonzero(pages < 0))

        def gathered(cache: Array, new: Array, place: Array = place, rows: Array = fresh) -> Array:
            return cache[place] if new is None else np.concatenate([cache[place], new[rows]])

        k = gathered(k_cache, k_new)
        v = k[..., :size] if value_size else gathered(v_cache, v_new)
        ahead = keys - positions[:, None, None]
        bias = np.where((-window < ahead) & ((ahead <= lookahead) | (not causal)), 0, -np.inf)
        out[rows], lse[rows] = _attend_masked(
            q[rows], k * k_scale, v * v_scale, bias, scale=scale, softcap=softcap
        )
    return (out, lse) if return_lse else out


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
