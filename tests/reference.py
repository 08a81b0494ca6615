"""The ops in float64 NumPy, written apart from their specs, one row at a time."""

import math

import ml_dtypes
import numpy as np
import torch

import kernmill as km

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
INT8_ACTIVATIONS = 2e-2
FP8_ACTIVATIONS = 4e-2  # Three bits of fraction round by 2.7e-2. An MoE layer rounds three times.


def exact(value):
    """A tensor or a Weight as a float64 or int64 array of its own."""
    if isinstance(value, km.Weight):
        value = value.dequantize()
    if not isinstance(value, torch.Tensor):
        return value
    wide = torch.float64 if value.is_floating_point() else torch.int64
    return value.detach().cpu().to(wide, copy=True).numpy()


def error(actual, expected):
    """The relative L2 error. Infinities must agree exactly, and any NaN makes it NaN."""
    actual, expected = exact(actual), exact(expected)
    assert actual.shape == expected.shape
    differing = actual != expected
    distance = np.linalg.norm(actual[differing] - expected[differing])
    return distance and distance / np.linalg.norm(expected[np.isfinite(expected)])


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps) * weight


def _activate(x, activation):
    gate, up = np.split(x, 2, axis=-1)
    if activation == "silu":
        return gate / (1 + np.exp(-gate)) * up
    if activation == "gelu":
        return gate / 2 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up
    return gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up


def silu_and_mul(x):
    return _activate(x, "silu")


def rotary_embedding(positions, q, k, cos_sin_cache, neox=True):
    pairs = cos_sin_cache.shape[1] // 2
    first = np.arange(pairs) * (1 if neox else 2)
    second = first + (pairs if neox else 1)
    for token, position in enumerate(positions):
        turn = cos_sin_cache[position, :pairs] + 1j * cos_sin_cache[position, pairs:]
        for heads in (q[token], k[token]) if position >= 0 else ():
            turned = (heads[:, first] + 1j * heads[:, second]) * turn
            heads[:, first], heads[:, second] = turned.real, turned.imag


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


def linear(x, weight, bias=None, act_quant=None):
    return x @ weight.T + (0 if bias is None else bias)


def topk_softmax(logits, k, renormalize=True):
    weights, ids = np.zeros((len(logits), k)), np.zeros((len(logits), k), np.int64)
    for token, row in enumerate(logits):
        ids[token] = sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:k]
        shares = np.exp(row - row.max())
        weights[token] = shares[ids[token]] / (shares[ids[token]] if renormalize else shares).sum()
    return weights, ids


def fused_experts(
    x, w13, w2, topk_weights, topk_ids, activation="silu", act_quant=None, w13_bias=None,
    w2_bias=None, expert_map=None,
):  # fmt: skip
    out = np.zeros_like(x)
    for (token, rank), chosen in np.ndenumerate(topk_ids):
        e = chosen if chosen < 0 or expert_map is None else expert_map[chosen]
        if e >= 0:
            hidden = w13[e] @ x[token] + (0 if w13_bias is None else w13_bias[e])
            row = w2[e] @ _activate(hidden, activation) + (0 if w2_bias is None else w2_bias[e])
            out[token] += topk_weights[token, rank] * row
    return out
