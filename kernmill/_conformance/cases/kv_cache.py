"""Writing the KV cache."""

from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Calls, case, randn
from kernmill._conformance.measure import IDENTICAL


def random_slots(tokens: int, blocks: int, block_size: int) -> torch.Tensor:
    slots = torch.randperm(blocks * block_size)[:tokens]
    slots[2:3] = -1
    return slots


def write_kv(
    dtype: torch.dtype, size: int, value_size: int, block_size: int,
    index: torch.dtype = torch.int64, **scales: Any,
) -> Calls:  # fmt: skip
    cached = E4M3 if scales else dtype
    for tokens, blocks in ((1, 4), (11, 9), (0, 2)):
        yield {
            "k": randn(dtype, tokens, 3, size),
            "v": randn(dtype, tokens, 3, value_size),
            "k_cache": randn(cached, blocks, 3, block_size, size).transpose(1, 2),
            "v_cache": randn(cached, blocks, block_size, 3, value_size),
            "slots": random_slots(tokens, blocks, block_size).to(index),
            **{n: torch.tensor(s) if isinstance(s, list) else s for n, s in scales.items()},
        }


CASES = [
    case(write_kv, F32, 64, 64, 16, bound=IDENTICAL),
    case(
        write_kv, F16, 100, 36, 5, index=torch.int32, strided=True, portable=True, bound=IDENTICAL
    ),
    case(
        write_kv,
        BF16,
        64,
        20,
        16,
        k_scale=0.003,
        v_scale=30.0,
        strided=True,
        portable=True,
        bound=IDENTICAL,
    ),
    case(write_kv, F32, 64, 64, 16, k_scales=[0.7, 2.0, 0.01], v_scales=[3.0], bound=IDENTICAL),
]
