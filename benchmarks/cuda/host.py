"""What a call costs the host, and that the size of a cache costs nothing."""

import time
from collections.abc import Callable
from functools import partial

import torch

from kernmill import ops


def calls(device: str) -> dict[str, Callable[[], object]]:
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, gain, q, k = randn(1, 64), randn(64), randn(1, 32, 128), randn(1, 8, 128)
    found: dict[str, Callable[[], object]] = {
        "torch.mul, 1 x 64": partial(torch.mul, x, gain),
        "ops.rms_norm, 1 x 64": partial(ops.rms_norm, x, gain),
    }
    for label, blocks in (("1 MiB", 16), ("1 GiB", 16 << 10)):
        caches = randn(2, blocks, 16, 8, 128).unbind()
        table = torch.arange(blocks - 16, blocks, device=device)[None]
        lengths, slots = torch.tensor([[256], [16 * blocks - 1]], device=device)
        found[f"ops.write_kv, {label} cache"] = partial(ops.write_kv, k, k, *caches, slots)
        attend = partial(ops.paged_attention, q, *caches, table, lengths)
        found[f"ops.paged_attention, {label} cache"] = attend
    return found


def microseconds(call: Callable[[], object], repeats: int = 300) -> float:
    """Wall time of calls back to back, the wait for the last included."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        samples.append(1e6 * (time.perf_counter() - start) / repeats)
    return sorted(samples)[len(samples) // 2]
