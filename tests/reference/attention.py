"""Paged attention, and writing its caches."""

import ml_dtypes
import numpy as np


def _to_fp8(x, scale):
    quotient = (x / np.float32(scale)).astype(np.float32).clip(-448, 448)
    return quotient.astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def write_kv(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    """The caches are taken to be fp8 if there are scales."""
    if k_scale:
        k, v = _to_fp8(k, k_scale), _to_fp8(v, v_scale)
    for token, slot in enumerate(slots):
        if slot >= 0:
            place = divmod(slot, k_cache.shape[1])
            k_cache[place], v_cache[place] = k[token], v[token]


def paged_attention(
    q, k_cache, v_cache, block_table, seq_lens, query_start=None, scale=None, causal=True,
    window=None, softcap=None, alibi_slopes=None, sinks=None, k_scale=1, v_scale=1,
    return_lse=False,
):  # fmt: skip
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
