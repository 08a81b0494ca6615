"""Routers."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn


def router_logits(dtype: torch.dtype, experts: int) -> Iterator[torch.Tensor]:
    for tokens in (1, 9, 0):
        logits = randn(dtype, tokens, experts, scale=2)
        logits[1:2] = logits[1:2].round()  # Ties.
        logits[2:3, 1:] = -math.inf
        yield logits


def topk_softmax(dtype: torch.dtype, experts: int, k: int, renormalize: bool) -> Calls:
    for logits in router_logits(dtype, experts):
        yield {"logits": logits, "k": k, "renormalize": renormalize}


def select_experts(
    dtype: torch.dtype, experts: int, k: int, biased: bool = False, **options: Any
) -> Calls:
    for logits in router_logits(dtype, experts):
        yield {"logits": logits, "k": k, "bias": randn(F32, experts) if biased else None, **options}


DEEPSEEK: Args = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_k": 2, "scale": 2.5}
CASES = [
    case(topk_softmax, F32, 4, 2, True, portable=True),
    case(topk_softmax, BF16, 128, 8, False),
    case(topk_softmax, F16, 70, 37, False, strided=True),
    case(select_experts, F32, 256, 8, biased=True, **DEEPSEEK),
    case(select_experts, F16, 30, 7, groups=5, top_groups=2, renormalize=False, strided=True),
]
