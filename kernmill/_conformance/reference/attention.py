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


def _merge_heads_first(
    x: Array, x_lse: Array, y: Array, y_lse: Array, return_lse: bool = False
) -> Array | tuple[Array, ...]:
    out, lse = merge_attention(x, x_lse.T, y, y_lse.T, return_lse=True)
    return (out, lse.T) if return_lse else out
