"""The machine's ceilings: read bandwidth, and the peak rates of its vector instructions."""

import contextlib
import ctypes
import mmap
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

BANDWIDTH, FP32_FMA, INT8_DOT, INT4_DOT = "bandwidth", "fp32_fma", "int8_dot", "int4_dot"
_TRIALS = 9
_REPEATS = 10_000_000

Ceilings = dict[str, float]  # Bytes or operations per second.


@cache
def rotation_bytes() -> int:
    """So much data that cycling through it leaves nothing useful in the last-level caches."""
    caches = {
        (folder / "shared_cpu_list").read_text(): (folder / "size").read_text()
        for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
        if (folder / "size").exists()
    }
    total = sum(int(size.strip().removesuffix("K")) << 10 for size in caches.values())
    return max(128 << 20, 3 * total)


@cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    flags = ["-O2", "-mcpu=native", "-shared", "-fPIC", "-ffreestanding", "-nostdlib"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ceilings.so")
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", path], check=True
        )
        return ctypes.CDLL(str(path))


def _function(name: str, arguments: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)((name, _library()))


def _best_rate(jobs: list[Callable[[], int]]) -> float:
    """Run each job on its own thread: ctypes releases the GIL."""
    best = 0.0
    with ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            done = sum(pool.map(lambda job: job(), jobs))
            best = max(best, done / (time.perf_counter() - start))
    return best


def _bandwidth(threads: int) -> float:
    share = max(4 * rotation_bytes() // threads, 128 << 20) & -mmap.PAGESIZE
    memory = mmap.mmap(-1, share * threads, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    parts = np.frombuffer(memory, np.uint8).reshape(threads, share)
    with ThreadPoolExecutor(threads) as pool:  # The first touch spreads pages over NUMA nodes.
        list(pool.map(lambda part: part.fill(1), parts))
    read = _function("read_memory", 3)
    return max(
        _best_rate([partial(read, part.ctypes.data, share, streams) for part in parts])
        for streams in (1, 2, 4, 8)
    )


def measure(threads: int) -> Ceilings:
    found = {BANDWIDTH: _bandwidth(threads)}
    for name in (FP32_FMA, INT8_DOT, INT4_DOT):
        if hasattr(_library(), name):
            found[name] = _best_rate([partial(_function(name, 1), _REPEATS)] * threads)
    return found
