"""Many LoRA adapters in one batch."""

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Calls, case, randn, weight


def add_lora(dtype: torch.dtype, n: int, k: int, rank: int, adapters: int = 3) -> Calls:
    down, up = (weight(dtype, (adapters, *shape), None) for shape in ((rank, k), (n, rank)))
    for tokens in (5, 1, 40, 150, 330, 0):
        ids = ((1 + 7 * torch.arange(tokens)) % (adapters + 2)).clamp(max=adapters).int() - 1
        rows = {"y": randn(dtype, tokens, n), "x": randn(dtype, tokens, k)}
        yield {**rows, "down": down, "up": up, "ids": ids, "scale": 1.5}


CASES = [
    case(add_lora, BF16, 144, 192, 16),
    case(add_lora, F16, 75, 72, 8, strided=True),
    case(add_lora, F32, 40, 37, 3, adapters=1, portable=True),
]
