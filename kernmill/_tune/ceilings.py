"""The machine's ceilings: read bandwidth, and the peak rates of its vector instructions."""

import contextlib
import ctypes
import mmap
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

BANDWIDTH = "bandwidth"
FP32_FMA, BF16_DOT, INT8_DOT, INT4_DOT = "fp32_fma", "bf16_dot", "int8_dot", "int4_dot"
_REPEATS = 1_000_000
_WAYS_TO_READ = ((1, 64), (2, 0), (2, 32), (4, 0), (4, 16), (8, 0))  # Streams, and lines ahead.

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


def _rate(jobs: list[Callable[[], int]]) -> float:
    """Run each job on its own thread: ctypes releases the GIL."""
    ready = threading.Barrier(len(jobs))

    def timed(job: Callable[[], int]) -> tuple[float, int, float]:
        ready.wait()
        return time.perf_counter(), job(), time.perf_counter()

    with ThreadPoolExecutor(len(jobs)) as pool:
        starts, amounts, ends = zip(*pool.map(timed, jobs), strict=True)
    return sum(amounts) / (max(ends) - min(starts))


@cache
def _memory(threads: int) -> Any:
    """A row of bytes for each thread to read."""
    share = max(2 * rotation_bytes() // threads, 64 << 20) & -mmap.PAGESIZE
    memory = mmap.mmap(-1, share * threads, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    parts = np.frombuffer(memory, np.uint8).reshape(threads, share)
    with ThreadPoolExecutor(threads) as pool:  # The first touch spreads pages over NUMA nodes.
        list(pool.map(lambda part: part.fill(1), parts))
    return parts


def measure(name: str, threads: int) -> float:
    """One short trial. It is 0 for a ceiling that is not known on this processor."""
    if name == BANDWIDTH:
        read, parts = _function("read_memory", 4), _memory(threads)
        return max(
            _rate([partial(read, part.ctypes.data, part.nbytes, *way) for part in parts])
            for way in _WAYS_TO_READ
        )
    if not hasattr(_library(), name):
        return 0.0
    return max(_rate([partial(_function(name, 1), _REPEATS)] * threads) for _ in range(3))
