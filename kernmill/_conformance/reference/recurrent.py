"""The recurrent ops, a token at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernmill._conformance.reference.common import Array


def _gate(z: Array) -> Array:
    return z / (1 + np.exp(-z))


def _recur(
    step: Callable[[Array, int, int], Array], sizes: tuple[int, int], shape: tuple[int, ...],
    states: Array, query_start: Array = None, slots: Array = None,
    has_state: Array = None, accepted: Array = None,
) -> None:  # fmt: skip
    """Calls step(state, row, token) for the next state."""
    spans = [(row, range(sizes[1])) for row in range(sizes[0])]
    if query_start is not None:
        spans = [(0, range(*query_start[s : s + 2])) for s in range(len(query_start) - 1)]
    for s, (row, tokens) in enumerate(spans):
        own = np.atleast_1d(s if slots is None else slots[s])
        if not tokens or own[: len(tokens)][-1] < 0:
            continue
        resumes = states is not None and (has_state is None or has_state[s])
        source = own[0 if accepted is None else accepted[s] - 1] if resumes else -1
        state = states[source] if source >= 0 else np.zeros(shape)
        for count, token in enumerate(tokens, 1):
            state = step(state, row, token)
            if states is not None and (slot := own[:count][-1]) >= 0:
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


def selective_scan(
    u: Array, delta: Array, A: Array, B: Array, C: Array, states: Array = None,
    z: Array = None, D: Array = None, delta_bias: Array = None, softplus: bool = False,
    **sequences: Any,
) -> Array:  # fmt: skip
    out = np.zeros_like(u)

    def step(h: Array, row: int, t: int) -> Array:
        d = delta[row, :, t] + (0 if delta_bias is None else delta_bias)
        d, x = (np.logaddexp(0, d) if softplus else d)[:, None], u[row, :, t]
        b, c = (np.repeat(m[row, :, :, t], len(A) // m.shape[1], 0) for m in (B, C))
        h = np.exp(d * A) * h + d * b * x[:, None]
        y = (h * c).sum(1) + (0 if D is None else D * x)
        out[row, :, t] = y if z is None else y * _gate(z[row, :, t])
        return h

    _recur(step, u.shape[::2], A.shape, states, **sequences)
    return out


def gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, states: Array = None,
    scale: float | None = None, normalize: bool = False, eps: float = 1e-6, erase: bool = True,
    D: Array = None, transposed_states: bool = False, **sequences: Any,
) -> Array:  # fmt: skip
    out, shape = np.zeros_like(v), (v.shape[2], k.shape[3], v.shape[3])
    if normalize:
        q, k = (t / np.sqrt((t * t).sum(-1, keepdims=True) + eps) for t in (q, k))
    q, k = (np.repeat(t, v.shape[2] // k.shape[2], 2) for t in (q, k))
    if transposed_states and states is not None:
        states = states.swapaxes(2, 3)

    def step(state: Array, row: int, t: int) -> Array:
        state = state * np.exp(g[row, t]).reshape(shape[0], -1, 1)
        miss = v[row, t] - (np.einsum("hk,hkv->hv", k[row, t], state) if erase else 0)
        state = state + np.einsum("hk,h,hv->hkv", k[row, t], beta[row, t], miss)
        out[row, t] = np.einsum("hk,hkv->hv", q[row, t], state) * (scale or shape[1] ** -0.5)
        out[row, t] += 0 if D is None else D[:, None] * v[row, t]
        return state

    _recur(step, v.shape[:2], shape, states, **sequences)
    return out
