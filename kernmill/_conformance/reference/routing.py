"""Routers."""

from collections.abc import Iterable

import numpy as np

from kernmill._conformance.reference.common import Array


def _best(keys: Array, among: Iterable[int], count: int) -> list[int]:
    return sorted(among, key=lambda i: (-keys[i], i))[:count]


def select_experts(
    logits: Array, k: int, scoring: str = "softmax", bias: Array = None, groups: int = 1,
    top_groups: int = 1, group_k: int = 1, renormalize: bool = True, scale: float = 1.0,
) -> tuple[Array, ...]:  # fmt: skip
    weights, ids = np.zeros((len(logits), k)), np.zeros((len(logits), k), np.int64)
    for token, row in enumerate(logits):
        if scoring == "softmax":
            row = np.exp(row - row.max()) / np.exp(row - row.max()).sum()
        elif scoring == "sigmoid":
            row = 1 / (1 + np.exp(-row))
        keys, size = row if bias is None else row + bias, len(row) // groups
        keys = np.fmax(keys, -np.inf)  # NaN ranks last.
        of_groups = np.sort(keys.reshape(groups, size))[:, -group_k:].sum(1)
        kept = _best(of_groups, range(groups), top_groups)
        ids[token] = _best(keys, (e for e in range(len(row)) if e // size in kept), k)
        chosen = row[ids[token]]
        weights[token] = scale * chosen / ((renormalize and chosen.sum()) or 1)
    return weights, ids


def topk_softmax(logits: Array, k: int, renormalize: bool = True) -> tuple[Array, ...]:
    return select_experts(logits, k, renormalize=renormalize)
