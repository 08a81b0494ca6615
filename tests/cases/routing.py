"""Routers."""

import math

from cases.common import BF16, F16, F32, case, randn


def topk_softmax(dtype, experts, k, renormalize):
    for tokens in (1, 9, 0):
        logits = randn(dtype, tokens, experts, scale=2)
        logits[1:2] = logits[1:2].round()  # Ties.
        logits[2:3, 1:] = -math.inf
        yield {"logits": logits, "k": k, "renormalize": renormalize}


CASES = [
    case(topk_softmax, F32, 4, 2, True, portable=True),
    case(topk_softmax, BF16, 128, 8, False),
    case(topk_softmax, F16, 70, 37, False, strided=True),
]
