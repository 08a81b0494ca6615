"""Engines' routers, their lists of each expert's rows, and the products over those."""

from collections.abc import Iterator

import torch

from kernmill._conformance.cases.common import BF16, E4M3, F32, Args, Calls, case, randn, weight
from kernmill._conformance.cases.compat import unwritten
from kernmill._conformance.cases.routing import router_logits
from kernmill._conformance.measure import IDENTICAL


def _route(dtype: torch.dtype, experts: int, k: int) -> Calls:
    for logits in router_logits(dtype, experts):
        options = {
            "scoring": "softmax",
            "bias": randn(F32, experts, scale=0.1),
            "renormalize": False,
        }
        yield unwritten("_route", "i64", tokens=len(logits), k=k) | {"logits": logits, **options}


def _align_blocks(dtype: torch.dtype, experts: int, k: int) -> Calls:
    expert_map = torch.randperm(experts).int() - 1
    for tokens, block in ((3, 2), (300, 16), (0, 4)):
        room = min(tokens * k + experts * (block - 1), tokens * k * block)
        ids = torch.randint(-1, experts + 2, (tokens, k), dtype=torch.int32)
        args = {"ids": ids, "experts": experts, "block_size": block, "expert_map": expert_map}
        yield args | unwritten("_align_blocks", room=room, blocks=-(-room // block))


def _expert_problems(dtype: torch.dtype, experts: int, k: int) -> Calls:
    for tokens in (5, 300, 0):
        ids = torch.randint(-1, experts, (tokens, k), dtype=torch.int32)
        results = unwritten("_expert_problems", experts=experts, rows=tokens * k)
        yield results | {"ids": ids, "inner": 24, "hidden": 40}


def _ranges(n: int, k: int) -> Iterator[tuple[int, Args]]:
    """Some rows are no expert's."""
    for counts in ([2, 0, 1], [140, 30, 0], [0, 0, 0]):
        starts = torch.tensor([0, *counts]).cumsum(0) + torch.tensor([0, 1, 1, 1]) * any(counts)
        sizes = torch.tensor([[m, n, k] for m in counts], dtype=torch.int32)
        yield int(starts[-1]), {"starts": starts[:-1], "sizes": sizes}


def _ranged_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    for rows, ranges in _ranges(n, k):
        x, y = randn(dtype, rows, k), randn(dtype, rows, n)
        yield ranges | {"x": x, "weight": weight(dtype, (3, n, k), None), "y": y}


def _widen_ranges(dtype: torch.dtype, k: int) -> Calls:
    for rows, ranges in _ranges(8, k):
        yield ranges | {
            "codes": torch.randint(256, (rows, k // 2), dtype=torch.uint8),
            "scales": randn(E4M3, 512, -(-k // 64) * 4).view(torch.uint8),
            "scale_starts": torch.tensor([0, 256, 384]),
            "x": randn(dtype, rows, k),
        }


def _ids_of_blocks(dtype: torch.dtype) -> Calls:
    for rows, listed in ((4, [1, 4, 0, 2, 4, 4, 3, 3]), (0, [])):
        yield {
            "sorted_rows": torch.tensor(listed, dtype=torch.int32),
            "block_experts": torch.tensor([5, 1, 2, 0][:rows], dtype=torch.int32),
            "total": torch.tensor([6 * bool(rows)], dtype=torch.int32),
            "ids": torch.full((rows,), 9, dtype=torch.int32),
            "block_size": 2,
        }


CASES = [
    case(_route, BF16, 20, 3),
    case(_align_blocks, F32, 67, 3, strided=True),
    case(_expert_problems, F32, 6, 2),
    case(_ranged_linear, BF16, 48, 128, strided=True),
    case(_widen_ranges, BF16, 80, bound=IDENTICAL),
    case(_ids_of_blocks, F32),
]
