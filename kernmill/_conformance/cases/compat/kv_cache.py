"""Writing, converting and copying engines' caches."""

from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Calls, case, randn
from kernmill._conformance.cases.kv_cache import random_slots, write_kv
from kernmill._conformance.measure import IDENTICAL


def _write_rows(dtype: torch.dtype, *sizes: Any) -> Calls:
    for args in write_kv(dtype, *sizes):
        args["slots"][3:4] = -5
        yield args


def _write_split(dtype: torch.dtype, size: int, block_size: int, **scales: Any) -> Calls:
    cached = E4M3 if scales else dtype
    prompt, blocks = torch.arange(35), 9
    for slots in (
        random_slots(37, blocks, block_size),
        prompt + block_size,
        prompt + 3,
        prompt[:0],
    ):
        tokens = len(slots)
        yield {
            **{name: randn(dtype, tokens, 2, size) for name in ("k", "v")},
            **{n: randn(cached, blocks, 2, size * block_size) for n in ("k_cache", "v_cache")},
            "slots": slots,
            "chunk": 16 // cached.itemsize,
            **{name: torch.tensor(values) for name, values in scales.items()},
        }


def _write_scaled_latent(dtype: torch.dtype) -> Calls:
    for tokens in (5, 0):
        latent = randn(dtype, tokens, 512)
        latent[1:2, 128:256] = 0
        yield {
            "latent": latent,
            "rotary": randn(dtype, tokens, 64),
            "cache": torch.randint(256, (3, 16, 656), dtype=torch.uint8),
            "slots": random_slots(tokens, 3, 16),
        }


def _convert_cache(dtype: torch.dtype) -> Calls:
    for shape in ((3, 4100), (2, 5), (0, 8)):
        codes = randn(E4M3, *shape).view(torch.uint8)
        yield {"source": codes, "destination": randn(dtype, *shape), "scale": 0.25}


def _copy_blocks(_: torch.dtype) -> Calls:
    chained = [[0, 1], [1, 2], [7, 8], [3, 0], [-1, 5], [7, 6], [4, 2], [5, -1], [9, 9]]
    for pairs, sizes in ((chained, (4200, 48)), ([[2, 0]], (7, 5000)), ([], (16, 16))):
        k_cache, v_cache = (torch.randint(256, (10, size), dtype=torch.uint8) for size in sizes)
        yield {
            "k_cache": k_cache,
            "v_cache": v_cache,
            "pairs": torch.tensor(pairs).long().view(-1, 2),
        }


CASES = [
    case(_write_rows, BF16, 128, 128, 16, bound=IDENTICAL),
    case(_write_split, BF16, 128, 16, strided=True, bound=IDENTICAL),
    case(_write_split, F32, 48, 8, k_scales=[0.01], v_scales=[0.5, 3.0], bound=IDENTICAL),
    case(_write_scaled_latent, BF16, strided=True, bound=IDENTICAL),
    case(_convert_cache, F16, strided=True, bound=IDENTICAL),
    case(_copy_blocks, F32, bound=IDENTICAL),
]
