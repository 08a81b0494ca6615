"""Norms, activations and rotary embedding."""

import math

import numpy as np


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps) * weight


def activate(x, activation):
    gate, up = np.split(x, 2, axis=-1)
    if activation == "silu":
        return gate / (1 + np.exp(-gate)) * up
    if activation == "gelu":
        return gate / 2 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up
    return gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up


def silu_and_mul(x):
    return activate(x, "silu")


def rotary_embedding(positions, q, k, cos_sin_cache, neox=True):
    pairs = cos_sin_cache.shape[1] // 2
    first = np.arange(pairs) * (1 if neox else 2)
    second = first + (pairs if neox else 1)
    for token, position in enumerate(positions):
        turn = cos_sin_cache[position, :pairs] + 1j * cos_sin_cache[position, pairs:]
        for heads in (q[token], k[token]) if position >= 0 else ():
            turned = (heads[:, first] + 1j * heads[:, second]) * turn
            heads[:, first], heads[:, second] = turned.real, turned.imag
