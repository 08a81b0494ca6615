"""The experts' layer."""

import ml_dtypes
import numpy as np

from kernmill._conformance.reference.common import Array
from kernmill._conformance.reference.rows import gated_activation


def fused_experts(
    x: Array, w13: Array, w2: Array, topk_weights: Array, topk_ids: Array, activation: str = "silu",
    act_quant: str | None = None, w13_bias: Array = None, w2_bias: Array = None,
    expert_map: Array = None, gate: str = "first",
) -> Array:  # fmt: skip
    out = np.zeros_like(x)
    for (token, rank), chosen in np.ndenumerate(topk_ids):
        e = chosen if chosen < 0 or expert_map is None else expert_map[chosen]
        if e >= 0:
            hidden = w13[e] @ x[token] + (0 if w13_bias is None else w13_bias[e])
            hidden = gated_activation(hidden, activation, gate)
            row = w2[e] @ hidden + (0 if w2_bias is None else w2_bias[e])
            out[token] += topk_weights[token, rank] * row
    return out


def batched_linear(
    x: Array, weight: Array, bias: Array = None, act_quant: str | None = None
) -> Array:
    return np.einsum("brk,bnk->brn", x, weight) + (0 if bias is None else bias[:, None])


def grouped_linear(
    x: Array, weight: Array, ids: Array, bias: Array = None, act_quant: str | None = None
) -> Array:
    out = np.zeros((*ids.shape, weight.shape[1]))
    for (token, rank), e in np.ndenumerate(ids):
        if e >= 0:
            out[token, rank] = weight[e] @ x[token] + (0 if bias is None else bias[e])
    return out


def sum_experts(x: Array, weights: Array = None) -> Array:
    return x.sum(1) if weights is None else np.einsum("tkh,tk->th", x, weights)


def _ranges(starts: Array, sizes: Array) -> list[slice]:
    return [slice(start, start + max(m, 0)) for start, (m, _, _) in zip(starts, sizes, strict=True)]


def _ranged_linear(x: Array, weight: Array, starts: Array, sizes: Array, y: Array) -> None:
    for e, rows in enumerate(_ranges(starts, sizes)):
        y[rows] = x[rows] @ weight[e].T


def _widen_ranges(
    codes: Array, scales: Array, starts: Array, sizes: Array, scale_starts: Array, x: Array
) -> None:
    numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.append(numbers, -numbers)[np.stack([codes % 16, codes // 16], -1)]
    scales = scales[: len(scales) // 128 * 128]  # Whole tiles.
    scales = scales.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    tiles = scales.reshape(-1, scales.shape[1] // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    plain = tiles.reshape(scales.shape).repeat(16, 1)[:, : x.shape[1]]
    for first, rows in zip(scale_starts, _ranges(starts, sizes), strict=True):
        x[rows] = values.reshape(x.shape)[rows] * plain[first:][: len(x[rows])]


def _ids_of_blocks(
    sorted_rows: Array, block_experts: Array, total: Array, ids: Array, block_size: int
) -> None:
    ids[:] = -1
    for position, row in enumerate(sorted_rows[: total[0]]):
        if 0 <= row < len(ids):
            ids[row] = block_experts[position // block_size]
