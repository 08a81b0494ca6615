"""The recurrent ops, a token at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernmill._conformance.reference.common import Array


def _softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def _gate(z: Array) -> Array:
    return z / (1 + np.exp(-z))


def _spans(batch: int, tokens: int, query_start: Array) -> list[tuple[int, range]]:
    if query_start is None:
        return [(row, range(tokens)) for row in range(batch)]
    return [(0, range(query_start[s], query_start[s + 1])) for s in range(len(query_start) - 1)]


def _recur(
    step: Callable[[Array, int, int], Array], sizes: tuple[int, int], shape: tuple[int, ...],
    states: Array, query_start: Array = None, slots: Array = None,
    has_state: Array = None,
) -> None:  # fmt: skip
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


def causal_conv1d(
    x: Array, weight: Array, bias: Array = None, states: Array = None,
    activation: str | None = None, **sequences: Any,
) -> Array:  # fmt: skip
    out = np.zeros_like(x)

    def step(state: Array, row: int, t: int) -> Array:
        window = np.column_stack([state, x[row, t]])
        y = (window * weight).sum(1) + (0 if bias is None else bias)
        out[row, t] = _gate(y) if activation else y
        return window[:, 1:]

    _recur(step, x.shape[:2], weight[:, 1:].shape, states, **sequences)
    return out


def _conv_transposed_states(states: Array, **rest: Any) -> Array:
    return causal_conv1d(states=states.swapaxes(1, 2), **rest)


def _scan_step(
    h: Array, row: int, t: int, u: Array, delta: Array, A: Array, B: Array, C: Array,
    D: Array = None, delta_bias: Array = None, softplus: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    d = delta[row, :, t] + (0 if delta_bias is None else delta_bias)
    d, x = (_softplus(d) if softplus else d)[:, None], u[row, :, t]
    b, c = (np.repeat(m[row, :, :, t], len(A) // m.shape[1], 0) for m in (B, C))
    h = np.exp(d * A) * h + d * b * x[:, None]
    return h, (h * c).sum(1) + (0 if D is None else D * x)


def selective_scan(
    u: Array, delta: Array, A: Array, B: Array, C: Array, states: Array = None,
    z: Array = None, query_start: Array = None, slots: Array = None,
    has_state: Array = None, **options: Any,
) -> Array:  # fmt: skip
    out = np.zeros_like(u)

    def step(h: Array, row: int, t: int) -> Array:
        h, y = _scan_step(h, row, t, u, delta, A, B, C, **options)
        out[row, :, t] = y if z is None else y * _gate(z[row, :, t])
        return h

    _recur(step, u.shape[::2], A.shape, states, query_start, slots, has_state)
    return out


def _scan_in_place(
    u: Array, delta: Array, A: Array, B: Array, C: Array, states: Array, z: Array,
    query_start: Array, has_state: Array, slot_table: Array, initial_column: Array,
    first_column: Array, last_column: Array, block_size: int, **options: Any,
) -> None:  # fmt: skip
    for s, (row, tokens) in enumerate(_spans(len(u), u.shape[2], query_start)):
        if last_column[s] == -1 or (final := slot_table[s, last_column[s]]) < 0:
            continue
        resumes = has_state[s] and initial_column[s] != -1
        initial = slot_table[s, initial_column[s]] if resumes else -1
        h = states[initial] if initial >= 0 else np.zeros_like(A)
        for done, t in enumerate(tokens, 1):
            h, delta[row, :, t] = _scan_step(h, row, t, u, delta, A, B, C, **options)
            z[row, :, t] = delta[row, :, t] * _gate(z[row, :, t])
            if done == len(tokens):
                states[final] = h
            elif done % block_size == 0:
                column = first_column[s] + done // block_size - 1
                if column != -1 and slot_table[s, column] != -1:
                    states[slot_table[s, column]] = h


def gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, states: Array = None,
    scale: float | None = None, normalize: bool = False, eps: float = 1e-6, **sequences: Any,
) -> Array:  # fmt: skip
    out, shape = np.zeros_like(v), (v.shape[2], k.shape[3], v.shape[3])
    if normalize:
        q, k = (t / np.sqrt((t * t).sum(-1, keepdims=True) + eps) for t in (q, k))
    q, k = (np.repeat(t, v.shape[2] // k.shape[2], 2) for t in (q, k))

    def step(state: Array, row: int, t: int) -> Array:
        state = state * np.exp(g[row, t])[:, None, None]
        miss = v[row, t] - np.einsum("hk,hkv->hv", k[row, t], state)
        state = state + np.einsum("hk,h,hv->hkv", k[row, t], beta[row, t], miss)
        out[row, t] = np.einsum("hk,hkv->hv", q[row, t], state) * (scale or shape[1] ** -0.5)
        return state

    _recur(step, v.shape[:2], shape, states, **sequences)
    return out


def _delta_gates(
    a: Array, b: Array, A_log: Array, dt_bias: Array, g: Array, beta: Array, sharpness: float,
    threshold: float,
) -> None:  # fmt: skip
    x = a + dt_bias
    g[:] = np.where(sharpness * x > threshold, x, _softplus(sharpness * x) / sharpness)
    g *= -np.exp(A_log)
    beta[:] = 1 / (1 + np.exp(-b))


def _split_projections(qkvz: Array, ba: Array, key_size: int) -> tuple[Array, ...]:
    tokens, _, width = qkvz.shape
    parts = np.split(qkvz, [key_size, 2 * key_size, width // 2 + key_size], 2) + np.split(ba, 2, 2)
    q, k, v, z, b, a = (np.hstack([*part.swapaxes(0, 1)]) for part in parts)
    return np.hstack([q, k, v]), z.reshape(tokens, b.shape[1], z.shape[1] // b.shape[1]), b, a
