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
