"""Pins the OpenMP threads that torch and the CPU kernels share."""

import ctypes
import os
import re
import threading

import torch

from kernmill.compat._arguments import torch_op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime import threads


def _cores(text: str) -> list[int]:
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?)(,\d{1,4}(-\d{1,4})?)*", text):
        raise ArgumentError(f"cpu_ids: expected a list such as '0-3,8', got {text!r}")
    ranges = ([int(n) for n in part.split("-")] for part in text.split(","))
    cores = sorted({core for ends in ranges for core in range(ends[0], ends[-1] + 1)})
    before = os.sched_getaffinity(0)
    try:  # The thread may be pinned already, so only the kernel knows what it may have.
        os.sched_setaffinity(0, cores)
        allowed = os.sched_getaffinity(0) == set(cores)
    except OSError:
        allowed = False
    os.sched_setaffinity(0, before)
    if not allowed:
        raise ArgumentError(f"cpu_ids: expected cores that this process may use, got {text!r}")
    return cores


@torch_op(schema="(str cpu_ids) -> str")
def init_cpu_threads_env(cpu_ids: str) -> str:
    """One thread on each of the cores. Gives a line for each. Sets no NUMA policy for memory."""
    cores, (_, parallel), lines = _cores(cpu_ids), threads.pool(), {}
    if not parallel:
        raise UnsupportedError("kernels are not on torch's OpenMP threads")
    torch.set_num_threads(len(cores))
    threads.set_num_threads(len(cores))
    number = threads.openmp_function("omp_get_thread_num")

    def pin(_: int) -> None:
        core = cores[number()]
        os.sched_setaffinity(0, [core])
        lines[core] = f"OMP tid: {threading.get_native_id()}, core {core}"

    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    run = ctypes.CFUNCTYPE(None, body, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(parallel)
    run(body(pin), None, len(cores), 0)
    return "\n".join(lines[core] for core in sorted(lines))
