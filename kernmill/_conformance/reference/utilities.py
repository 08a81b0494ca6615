"""The Hadamard transform, and the ops on logits."""

import numpy as np

from kernmill._conformance.reference.common import Array


def _sylvester(n: int) -> Array:
    return np.kron([[1, 1], [1, -1]], _sylvester(n // 2)) if n > 1 else np.ones((1, 1))


def hadamard_transform(x: Array) -> Array:
    """A large matrix is the Kronecker product of two small ones."""
    n = x.shape[-1]
    low = min(n, 128)
    blocks = x.reshape(*x.shape[:-1], n // low, low)
    return (_sylvester(n // low) @ blocks @ _sylvester(low)).reshape(x.shape) / np.sqrt(n)


def _select_columns(x: Array, order: Array) -> Array:
    return x[..., order] * (order != -1)


def _penalize(logits: Array, in_prompt: Array, in_output: Array, penalties: Array) -> None:
    logits *= penalties[:, None] ** (-np.sign(logits) * (in_prompt | in_output))


def _top_k_indices(
    logits: Array, indices: Array, ends: Array, starts: Array = None, rows_each: int = 1
) -> None:
    ends = (ends[:, None] + np.arange(1 - rows_each, 1)).flatten()
    for row, end in enumerate(ends):
        start = 0 if starts is None else starts[row // rows_each]
        best = sorted(range(end - start), key=lambda i: -logits[row, start + i])[: indices.shape[1]]
        indices[row] = sorted(best) + [-1] * (indices.shape[1] - len(best))


def _select_rows(x: Array, order: Array) -> Array:
    return np.pad(x, ((0, 1), (0, 0)))[order]
