"""Routers, and the sorts that engines see."""

from collections.abc import Iterable
from typing import Any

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


def _route(logits: Array, weights: Array, ids: Array, places: Array, **options: Any) -> None:
    weights[:], ids[:] = select_experts(logits, ids.shape[1], **options)
    for token, rank in np.ndindex(ids.shape):
        places[token, rank] = rank * len(ids) + token


def _align_blocks(
    ids: Array, experts: int, block_size: int, sorted_rows: Array, block_experts: Array,
    total: Array, expert_map: Array,
) -> None:  # fmt: skip
    local = [expert_map[e] if 0 <= e < experts else -1 for e in ids.flat]
    listed, owners = list[int](), list[int]()
    for expert in range(experts):
        listed += [row for row, e in enumerate(local) if e == expert]
        listed += [ids.size] * (-len(listed) % block_size)
        owners += [expert] * (len(listed) // block_size - len(owners))
    sorted_rows[:] = listed + [ids.size] * (len(sorted_rows) - len(listed))
    block_experts[:] = owners + [0] * (len(block_experts) - len(owners))
    total[0] = len(listed)


def _expert_problems(
    ids: Array, offsets: Array, first_sizes: Array, second_sizes: Array, sources: Array,
    positions: Array, inner: int, hidden: int,
) -> None:  # fmt: skip
    offsets[0], positions[:] = 0, (ids >= 0).sum()
    for e in range(len(first_sizes)):
        rows = np.flatnonzero(ids == e)
        offsets[e + 1] = offsets[e] + len(rows)
        sources[offsets[e] : offsets[e + 1]] = rows // ids.shape[1]
        positions[rows] = range(offsets[e], offsets[e + 1])
        for sizes, n, k in ((first_sizes, 2 * inner, hidden), (second_sizes, hidden, inner)):
            sizes[e] = (n, len(rows), k) if ids.size <= 64 else (len(rows), n, k)
