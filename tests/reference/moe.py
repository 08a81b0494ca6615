"""The experts' layer."""

import numpy as np

from reference.rows import activate


def fused_experts(
    x, w13, w2, topk_weights, topk_ids, activation="silu", act_quant=None, w13_bias=None,
    w2_bias=None, expert_map=None,
):  # fmt: skip
    out = np.zeros_like(x)
    for (token, rank), chosen in np.ndenumerate(topk_ids):
        e = chosen if chosen < 0 or expert_map is None else expert_map[chosen]
        if e >= 0:
            hidden = w13[e] @ x[token] + (0 if w13_bias is None else w13_bias[e])
            row = w2[e] @ activate(hidden, activation) + (0 if w2_bias is None else w2_bias[e])
            out[token] += topk_weights[token, rank] * row
    return out


def batched_linear(x, weight, bias=None, act_quant=None):
    return np.einsum("brk,bnk->brn", x, weight) + (0 if bias is None else bias[:, None])


def grouped_linear(x, weight, ids, bias=None, act_quant=None):
    out = np.zeros((*ids.shape, weight.shape[1]))
    for (token, rank), e in np.ndenumerate(ids):
        if e >= 0:
            out[token, rank] = weight[e] @ x[token] + (0 if bias is None else bias[e])
    return out


def sum_experts(x, weights=None):
    return x.sum(1) if weights is None else np.einsum("tkh,tk->th", x, weights)


def _add_scaled(x, other, scale):
    return x + scale * other
