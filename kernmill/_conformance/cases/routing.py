"""Routers, and the sorts that engines see."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn


def _logits(dtype: torch.dtype, experts: int) -> Iterator[torch.Tensor]:
    for tokens in (1, 9, 0):
        logits = randn(dtype, tokens, experts, scale=2)
        logits[1:2] = logits[1:2].round()  # Ties.
        logits[2:3, 1:] = -math.inf
        yield logits


def _unwritten(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.full(shape, -7, dtype=dtype)


def topk_softmax(dtype: torch.dtype, experts: int, k: int, renormalize: bool) -> Calls:
    for logits in _logits(dtype, experts):
        yield {"logits": logits, "k": k, "renormalize": renormalize}


def select_experts(
    dtype: torch.dtype, experts: int, k: int, biased: bool = False, **options: Any
) -> Calls:
    for logits in _logits(dtype, experts):
        yield {"logits": logits, "k": k, "bias": randn(F32, experts) if biased else None, **options}


def _route(dtype: torch.dtype, experts: int, k: int) -> Calls:
    for logits in _logits(dtype, experts):
        shape = len(logits), k
        yield {
            "logits": logits,
            "weights": torch.zeros(shape),
            "ids": _unwritten(*shape, dtype=torch.int64),
            "places": _unwritten(*shape),
            "scoring": "softmax",
            "bias": randn(F32, experts, scale=0.1),
            "renormalize": False,
        }


def _align_blocks(dtype: torch.dtype, experts: int, k: int) -> Calls:
    expert_map = torch.randperm(experts).int() - 1
    for tokens, block in ((3, 2), (300, 16), (0, 4)):
        room = min(tokens * k + experts * (block - 1), tokens * k * block)
        yield {
            "ids": torch.randint(-1, experts + 2, (tokens, k), dtype=torch.int32),
            "experts": experts,
            "block_size": block,
            "sorted_rows": _unwritten(room),
            "block_experts": _unwritten(-(-room // block)),
            "total": _unwritten(1),
            "expert_map": expert_map,
        }


def _expert_problems(dtype: torch.dtype, experts: int, k: int) -> Calls:
    for tokens in (5, 300, 0):
        yield {
            "ids": torch.randint(-1, experts, (tokens, k), dtype=torch.int32),
            "offsets": _unwritten(experts + 1),
            **{name: _unwritten(experts, 3) for name in ("first_sizes", "second_sizes")},
            **{name: _unwritten(tokens * k) for name in ("sources", "positions")},
            "inner": 24,
            "hidden": 40,
        }


DEEPSEEK: Args = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_k": 2, "scale": 2.5}
CASES = [
    case(topk_softmax, F32, 4, 2, True, portable=True),
    case(topk_softmax, BF16, 128, 8, False),
    case(topk_softmax, F16, 70, 37, False, strided=True),
    case(select_experts, F32, 256, 8, biased=True, **DEEPSEEK),
    case(select_experts, F16, 30, 7, groups=5, top_groups=2, renormalize=False, strided=True),
    case(_route, BF16, 20, 3),
    case(_align_blocks, F32, 67, 3, strided=True),
    case(_expert_problems, F32, 6, 2),
]
