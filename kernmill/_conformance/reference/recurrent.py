# mypy: ignore-errors
"""The recurrent ops, a token at a time."""

import numpy as np


def _softplus(x):
    return np.logaddexp(0, x)


def _gate(z):
    return z / (1 + np.exp(-z))


def _spans(batch, tokens, query_start):
    if query_start is None:
        return [(row, range(tokens)) for row in range(batch)]
    return [(0, range(query_start[s], query_start[s + 1])) for s in range(len(query_start) - 1)]


def _recur(step, sizes, shape, states, query_start=None, slots=None, has_state=None):
    """Calls step(state, row, token) for the next state."""
    for s, (row, tokens) in enumerate(_spans(*sizes, query_start)):
        slot = s if slots is None else slots[s]
        if slot < 0 or not tokens:
            continue
        resumes = states is not None and (has_state is None or has_state[s])
        state = states[slot] if resumes else np.zeros(shape)
        for token in tokens:
            state = step(state, row, token)
        if states is not None:
            states[slot] = state


def causal_conv1d(x, weight, bias=None, states=None, activation=None, **sequences):
    out = np.zeros_like(x)

    def step(state, row, t):
        window = np.column_stack([state, x[row, t]])
        y = (window * weight).sum(1) + (0 if bias is None else bias)
        out[row, t] = _gate(y) if activation else y
        return window[:, 1:]

    _recur(step, x.shape[:2], weight[:, 1:].shape, states, **sequences)
    return out


def _scan_step(h, row, t, u, delta, A, B, C, D=None, delta_bias=None, softplus=False):
    d = delta[row, :, t] + (0 if delta_bias is None else delta_bias)
    d, x = (_softplus(d) if softplus else d)[:, None], u[row, :, t]
    b, c = (np.repeat(m[row, :, :, t], len(A) // m.shape[1], 0) for m in (B, C))
    h = np.exp(d * A) * h + d * b * x[:, None]
    return h, (h * c).sum(1) + (0 if D is None else D * x)


def selective_scan(
    u, delta, A, B, C, states=None, z=None, query_start=None, slots=None, has_state=None, **options
):
    out = np.zeros_like(u)

    def step(h, row, t):
        h, y = _scan_step(h, row, t, u, delta, A, B, C, **options)
        out[row, :, t] = y if z is None else y * _gate(z[row, :, t])
        return h

    _recur(step, u.shape[::2], A.shape, states, query_start, slots, has_state)
    return out


def _scan_in_place(
    u, delta, A, B, C, states, z, query_start, has_state, slot_table, initial_column, first_column,
    last_column, block_size, **options,
):  # fmt: skip
    for s, (row, tokens) in enumerate(_spans(*u.shape[::2], query_start)):
        if (final := slot_table[s, last_column[s]]) < 0:
            continue
        h = states[slot_table[s, initial_column[s]]] if has_state[s] else np.zeros_like(A)
        for done, t in enumerate(tokens, 1):
            h, delta[row, :, t] = _scan_step(h, row, t, u, delta, A, B, C, **options)
            z[row, :, t] = delta[row, :, t] * _gate(z[row, :, t])
            if done == len(tokens):
                states[final] = h
            elif done % block_size == 0:
                states[slot_table[s, first_column[s] + done // block_size - 1]] = h


def gated_delta_rule(q, k, v, g, beta, states=None, scale=None, normalize=False, **sequences):
    out, shape = np.zeros_like(v), (v.shape[2], k.shape[3], v.shape[3])
    if normalize:
        q, k = (t / np.sqrt((t * t).sum(-1, keepdims=True) + 1e-6) for t in (q, k))
    q, k = (np.repeat(t, v.shape[2] // k.shape[2], 2) for t in (q, k))

    def step(state, row, t):
        state = state * np.exp(g[row, t])[:, None, None]
        miss = v[row, t] - np.einsum("hk,hkv->hv", k[row, t], state)
        state = state + np.einsum("hk,h,hv->hkv", k[row, t], beta[row, t], miss)
        out[row, t] = np.einsum("hk,hkv->hv", q[row, t], state) * (scale or shape[1] ** -0.5)
        return state

    _recur(step, v.shape[:2], shape, states, **sequences)
    return out


def _delta_gates(a, b, A_log, dt_bias, g, beta, sharpness, threshold):
    x = a + dt_bias
    g[:] = np.where(sharpness * x > threshold, x, _softplus(sharpness * x) / sharpness)
    g *= -np.exp(A_log)
    beta[:] = 1 / (1 + np.exp(-b))


def _split_projections(qkvz, ba, key_size):
    tokens, _, width = qkvz.shape
    parts = np.split(qkvz, [key_size, 2 * key_size, width // 2 + key_size], 2) + np.split(ba, 2, 2)
    q, k, v, z, b, a = (np.hstack(part.swapaxes(0, 1)) for part in parts)
    return np.hstack([q, k, v]), z.reshape(tokens, b.shape[1], z.shape[1] // b.shape[1]), b, a
