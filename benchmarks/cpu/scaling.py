"""Time and peak memory at ten times the context and the batch: `python -m benchmarks.cpu.scaling`.

Peak memory is how far a first call raises the resident set, so it counts the result and all
scratch memory. The kernel counts it to within a few hundred KiB. Reading it takes Linux and glibc.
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

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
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
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident("VmRSS")
    result = case.run()
    return _resident("VmHWM") - before, result.nbytes


def _memory(case: Case) -> list[str]:
    case.run()  # Compiles it.
    with ThreadPoolExecutor(1) as fresh:  # A new thread has no scratch memory yet.
        return [f"{n / 2**20:.1f}" for n in fresh.submit(_peak_and_result_bytes, case).result()]


def main() -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 16 << 10)  # Or a call would reuse memory that is already resident.
    pairs = {name: (build(size), build(10 * size)) for name, (size, build) in SERIES.items()}
    memory = {name: [_memory(case) for case in pair] for name, pair in pairs.items()}
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # As glibc comes to set them in a running program.
    mallopt(_M_TRIM_THRESHOLD, 64 << 20)

    print("| Work | Size | ms | Peak MiB | The result's MiB |\n|---|---|---|---|---|")
    for name, pair in pairs.items():
        times = [f"{1e3 * min(timeit.repeat(case.run, number=1, repeat=4)):.2f}" for case in pair]
        sizes = [str(SERIES[name][0] * factor) for factor in (1, 10)]
        cells = (" → ".join(both) for both in (sizes, times, *zip(*memory[name], strict=True)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
