"""Ops that treat each row by itself. Nothing is rounded, `stepwise` or not."""

import math

import numpy as np

from kernmill._conformance.reference.common import Array


def _sum_in_place(x: Array, residual: Array) -> Array:
    return x if residual is None else np.add(x, residual, out=residual)


def rms_norm(
    x: Array, weight: Array = None, eps: float = 1e-6, residual: Array = None,
    gate: Array = None, unit_offset: bool = False, stepwise: bool = False,
) -> Array:  # fmt: skip
    x = _sum_in_place(x, residual)
    x = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)
    x = x if weight is None else x * (weight + unit_offset)
    return x if gate is None else x * gate / (1 + np.exp(-gate))


def layer_norm(
    x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5,
    residual: Array = None,
) -> Array:  # fmt: skip
    x = _sum_in_place(x, residual)
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + (0 if bias is None else bias)


def _function(x: Array, activation: str, threshold: float = 0.0) -> Array:
    if activation in ("silu", "gelu_quick"):
        return x / (1 + np.exp(-x * (1 if activation == "silu" else 1.702)))
    if activation == "relu":
        return x * (x > threshold)
    if activation == "relu2":
        return np.maximum(x, 0) ** 2
    if activation == "gelu":
        return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))
    assert activation in ("gelu_tanh", "gelu_new", "gelu_fast")
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def activation(x: Array, activation: str) -> Array:
    return _function(x, activation)


def gated_activation(
    x: Array, activation: str = "silu", gate: str = "first", alpha: float = 1.702,
    limit: float = 7.0, threshold: float = 0.0, stepwise: bool = False,
) -> Array:  # fmt: skip
    low, high = np.split(x, 2, axis=-1)
    places = {"first": (low, high), "second": (high, low), "even": (x[..., ::2], x[..., 1::2])}
    gates, up = places[gate]
    if activation == "situ":
        return 100 * np.tanh(gates / 4) * np.tanh(up / 25) / (1 + np.exp(-gates))
    if activation == "silu_clamped":
        return _function(np.minimum(gates, limit), "silu") * np.clip(up, -limit, limit)
    if activation != "swigluoai":
        return _function(gates, activation, threshold) * up
    gates = np.minimum(gates, limit)
    return gates / (1 + np.exp(-alpha * gates)) * (np.clip(up, -limit, limit) + 1)


def silu_and_mul(x: Array) -> Array:
    return gated_activation(x)


def rotary_embedding(
    positions: Array, q: Array, k: Array, cos_sin_cache: Array, neox: bool = True,
    q_weight: Array = None, k_weight: Array = None, eps: float = 1e-6,
    stepwise: bool = False,
) -> None:  # fmt: skip
    pairs = cos_sin_cache.shape[1] // 2
    first = np.arange(pairs) * (1 if neox else 2)
    second = first + (pairs if neox else 1)
    for token in np.flatnonzero(positions >= 0):
        cos, sin = np.split(cos_sin_cache[positions[token]], 2)
        for tensor, weight in [(q, q_weight), (k, k_weight)][: 1 if k is None else 2]:
            heads = tensor[token]
            if weight is not None:
                heads[:] = rms_norm(heads, weight, eps)
            turned = (heads[:, first] + 1j * heads[:, second]) * (cos + 1j * sin)
            heads[:, first], heads[:, second] = turned.real, turned.imag


def _sylvester(n: int) -> Array:
    return np.kron([[1, 1], [1, -1]], _sylvester(n // 2)) if n > 1 else np.ones((1, 1))


def hadamard_transform(x: Array) -> Array:
    """A large matrix is the Kronecker product of two small ones."""
    n = x.shape[-1]
    low = min(n, 128)
    blocks = x.reshape(*x.shape[:-1], n // low, low)
    return (_sylvester(n // low) @ blocks @ _sylvester(low)).reshape(x.shape) / np.sqrt(n)
