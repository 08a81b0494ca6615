"""Matrix products, and the experts' layer. Activations stay as they are, `act_quant` or not."""

import numpy as np

from kernmill._conformance.reference import rows
from kernmill._conformance.reference.common import Array


def fused_experts(
    x: Array, w13: Array, w2: Array, topk_weights: Array, topk_ids: Array, activation: str = "silu",
    act_quant: str | None = None, w13_bias: Array = None, w2_bias: Array = None,
    expert_map: Array = None, gate: str | None = "first", alpha: float = 1.702, limit: float = 7.0,
    weights_on_input: bool = False,
) -> Array:  # fmt: skip
    out = np.zeros_like(x)
    for (token, rank), chosen in np.ndenumerate(topk_ids):
        e = chosen if chosen < 0 or expert_map is None else expert_map[chosen]
        if e >= 0:
            share = topk_weights[token, rank]
            given = x[token] * share if weights_on_input else x[token]
            hidden = w13[e] @ given + (0 if w13_bias is None else w13_bias[e])
            if gate:
                hidden = rows.gated_activation(hidden, activation, gate, alpha, limit)
            else:
                hidden = rows.activation(hidden, activation)
            row = w2[e] @ hidden + (0 if w2_bias is None else w2_bias[e])
            out[token] += row if weights_on_input else share * row
    return out


def linear(x: Array, weight: Array, bias: Array = None, act_quant: str | None = None) -> Array:
    return x @ weight.T + (0 if bias is None else bias)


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
