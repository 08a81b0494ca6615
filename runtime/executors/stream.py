"""Replays a launch plan on torch's current stream, and never waits for the GPU."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import c_size_t, c_uint, c_void_p
from functools import cache, partial
from typing import Any

from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import Copy, Fill, KernelLaunch
from kernmill.runtime.call.check import Layout, Run
from kernmill.runtime.drivers.gpu import Gpu, Queue
from kernmill.runtime.executors import plan


class StreamExecutor:
    def __init__(self, artifact: Artifact, device: Gpu) -> None:
        self._artifact, self._gpu = artifact, device
        self._modules: dict[str, c_void_p] = {}
        self._kernels: dict[tuple[str, str], c_void_p] = {}

    def prepare(self, entry: str, layout: Layout) -> Run:
        current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        gpu, replay_on = self._gpu, cache(partial(self._bind, entry, layout))

        def run(inputs: list[int]) -> None:
            stream = current_stream(gpu.ordinal)
            replay_on(gpu.sms_of(stream))(inputs, stream)

        return run

    def _bind(self, entry: str, layout: Layout, sms: int) -> Callable[[list[int], int], None]:
        bound = plan.bind(self._artifact.manifest.entries[entry], layout.fixed, sms)
        slots: Any = (ctypes.c_uint64 * (bound.computed + len(bound.constants)))()
        slots[bound.computed :] = bound.constants
        store = partial(struct.Struct(f"<{bound.computed}Q").pack_into, slots, 0)
        steps = [self._step(step, slots) for step in bound.steps]
        size = bound.scratch_bytes
        allocate = layout.family.allocator((size,), "u8", layout.device) if size else None
        gpu, compute, lock = self._gpu, bound.compute, threading.Lock()
        is_current = gpu.current_test()

        def launch(stream: int) -> None:
            for step in steps:
                if code := step(stream):
                    gpu.check(code)

        def replay(inputs: list[int], stream: int) -> None:
            # torch's allocator is ordered by stream, so the scratch may be freed once queued.
            scratch = allocate() if allocate else None
            inputs += gpu.status, scratch.data_ptr() if scratch is not None else 0
            with lock:
                store(*compute(inputs))
                if is_current():
                    launch(stream)
                else:
                    with gpu.current():
                        launch(stream)

        return replay

    def _step(self, step: plan.Step, slots: Any) -> Queue:
        action = step.action
        if isinstance(action, KernelLaunch):
            base = ctypes.addressof(slots)
            pointers = (c_void_p * len(step.slots))(*(base + 8 * slot for slot in step.slots))
            return self._gpu.launcher(self._kernel(action), action, step.grid, pointers)

        (destination, operand), (size,) = step.slots, step.grid
        if isinstance(action, Copy):
            function, second, count = self._gpu.copier(), c_void_p, size
        else:
            assert isinstance(action, Fill)
            function = self._gpu.filler(8 * action.pattern_size)
            second, count = c_uint, size // action.pattern_size  # type: ignore[assignment]
        return lambda stream: function(
            c_void_p(slots[destination]), second(slots[operand]), c_size_t(count), c_void_p(stream)
        )

    def _kernel(self, launch: KernelLaunch) -> c_void_p:
        key = launch.image, launch.kernel
        if key not in self._kernels:
            if launch.image not in self._modules:
                self._modules[launch.image] = self._gpu.load(self._artifact.member(launch.image))
            module = self._modules[launch.image]
            self._kernels[key] = self._gpu.kernel(module, launch.kernel, launch.shared_bytes)
        return self._kernels[key]
