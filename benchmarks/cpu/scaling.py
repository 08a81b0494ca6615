"""Time and peak memory at ten times the context and the batch: `python -m benchmarks.cpu.scaling`.

Peak memory is how far a first call raises the resident set, so it counts the result and all
scratch memory. Reading it takes Linux and glibc.
"""

import ctypes
import re
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.cpu import ours
from benchmarks.cpu.case import Case
from benchmarks.cpu.workloads import Attention, Moe, QuantizedGemm

_bf16 = partial(Attention, dtype=torch.bfloat16)

# For each piece of work, its smaller size, and the call at a size.
SERIES: dict[str, tuple[int, Callable[[int], Case]]] = {
    "decode, context": (4096, lambda n: ours.attention(_bf16([n]))),
    "decode, batch of 1024 keys": (4, lambda n: ours.attention(_bf16([1024] * n))),
    "prefill, context": (1024, lambda n: ours.attention(_bf16([n], prefill=True))),
    "prefill, batch of 1024 tokens": (1, lambda n: ours.attention(_bf16([1024] * n, prefill=True))),
    "int4 linear, rows": (64, lambda n: ours.quantized_linear(QuantizedGemm(n, 4096, 4096, 4))),
    "int4 linear in floats, rows": (
        64,
        lambda n: ours.quantized_linear(QuantizedGemm(n, 4096, 4096, 4), act_quant=None),
    ),
    "int4 MoE, tokens": (128, lambda n: ours.moe(Moe(n))),
}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def _peak_and_result_bytes(case: Case) -> tuple[int, int]:
    ctypes.CDLL(None).malloc_trim(0)  # Or the call would reuse memory that is already resident.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident("VmRSS")
    result = case.run()
    return _resident("VmHWM") - before, result.nbytes


def main() -> None:
    print("| Work | Size | ms | Peak MiB | Of which the result |\n|---|---|---|---|---|")
    for name, (size, build) in SERIES.items():
        measured = []
        for case in (build(size), build(10 * size)):
            seconds = min(timeit.repeat(case.run, number=1, repeat=3))
            with ThreadPoolExecutor(1) as fresh:  # A new thread has no scratch memory yet.
                peak, result = fresh.submit(_peak_and_result_bytes, case).result()
            measured.append(
                (f"{1e3 * seconds:.2f}", f"{peak / 2**20:.1f}", f"{result / 2**20:.1f}")
            )
        cells = (" → ".join(pair) for pair in zip(*measured, strict=True))
        print(f"| {name} | {size} → {10 * size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
