"""Times calls on this machine, with their data rotated past its caches."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernmill.errors import UnsupportedError
from kernmill.runtime.call import memo
from kernmill.runtime.drivers import devices
from kernmill.targets import Target, toolchain

_TORCH_BUILDS = {"cuda": "CUDA", "hip": "ROCm"}
_ROTATION_BYTES = 200 << 20  # Past any last-level cache.
_MOST_COPIES = 32
_ROUNDS = 7

Timer = Callable[[], float]  # Gives the seconds of one call.


def device_for(target: Target) -> str:
    """The device here on which a target's code can be timed."""
    if target.device == "cpu":
        toolchain.require(target)
    elif target.device not in _TORCH_BUILDS:
        raise UnsupportedError(f"{target.name} runs generated code, which is not timed or tuned")
    elif not torch.cuda.is_available() or devices.kind("cuda") != target.device:
        build = _TORCH_BUILDS[target.device]
        raise UnsupportedError(f"timing {target.name} needs a GPU, and torch built for {build}")
    device = devices.canonical(target.device)
    if device != "cpu" and (own := devices.target_of(device)) != target:
        raise UnsupportedError(f"this GPU is {own.name}, so it cannot time {target.name}")
    if not devices.features(device).issuperset(target.features):
        raise UnsupportedError(f"this machine cannot run {target.name}, so it cannot time it")
    return device


def copies(size: int) -> int:
    """How many sets of data of this many bytes take turns."""
    return min(_MOST_COPIES, math.ceil(_ROTATION_BYTES / max(size, 1)))


def timer(call: memo.Caller, sets: Sequence[Sequence[Any]], device: str) -> Timer:
    """Of a call that has been made once. On a GPU it is replayed in a graph, without the host."""
    return (_cpu_timer if device == "cpu" else _gpu_timer)(call, sets)


def medians(timers: Mapping[str, Timer]) -> dict[str, float]:
    """The timers take turns, so that a machine that drifts favours none."""
    rounds = [{label: timer() for label, timer in timers.items()} for _ in range(_ROUNDS)]
    return {label: statistics.median(times[label] for times in rounds) for label in timers}


def _cpu_timer(call: memo.Caller, sets: Sequence[Sequence[Any]]) -> Timer:
    turn = 0

    def timer() -> float:
        nonlocal turn
        start, first = time.perf_counter(), turn
        while (elapsed := time.perf_counter() - start) < 0.02 or turn == first:
            call(sets[turn % len(sets)])
            turn += 1
        return elapsed / (turn - first)

    return timer


def _gpu_timer(call: memo.Caller, sets: Sequence[Sequence[Any]]) -> Timer:
    graph, calls = torch.cuda.CUDAGraph(), [*sets] * -(-4 // len(sets))
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would collect garbage too.
        graph.capture_begin()
        for values in calls:
            call(values)
        graph.capture_end()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return timer
