"""Replays a launch plan on torch's current CUDA stream, and never waits for the GPU."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any

from kernmill.runtime import cuda, plan
from kernmill.runtime.artifact import Artifact
from kernmill.runtime.call import Layout, Run
from kernmill.runtime.manifest import Copy, Fill, KernelLaunch


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, padding, and its value of 64 bytes.
_START_EARLY = (c_uint * 18)(6, 0, 1)


class StreamExecutor:
    def __init__(self, artifact: Artifact, device: cuda.Device) -> None:
        self._artifact, self._gpu = artifact, device
        self._modules: dict[str, c_void_p] = {}
        self._kernels: dict[tuple[str, str], c_void_p] = {}

    def prepare(self, entry: str, layout: Layout) -> Run:
        bound = plan.bind(self._artifact.manifest.entries[entry], layout.fixed)
        slots: Any = (ctypes.c_uint64 * (bound.computed + len(bound.constants)))()
        slots[bound.computed :] = bound.constants
        store = partial(struct.Struct(f"<{bound.computed}Q").pack_into, slots, 0)
        steps = [self._step(step, slots) for step in bound.steps]
        size = bound.scratch_bytes
        allocate = layout.family.allocator((size,), "u8", layout.device) if size else None
        current_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
        gpu, compute, lock = self._gpu, bound.compute, threading.Lock()
        context = c_void_p()
        read_context = partial(cuda.driver().cuCtxGetCurrent, byref(context))

        def launch() -> None:
            stream = current_stream(gpu.ordinal)
            for step in steps:
                if code := step(stream):
                    cuda.check(code)

        def run(inputs: list[int]) -> None:
            # torch's allocator is ordered by stream, so the scratch may be freed once queued.
            scratch = allocate() if allocate else None
            inputs += gpu.status, scratch.data_ptr() if scratch is not None else 0
            with lock:
                store(*compute(inputs))
                read_context()
                if context.value == gpu.context.value:
                    launch()
                else:
                    with gpu.current():
                        launch()

        return run

    def _step(self, step: plan.Step, slots: Any) -> Callable[[int], int]:
        """A function that queues the step on a stream and returns the driver's status."""
        driver, action = cuda.driver(), step.action
        if isinstance(action, KernelLaunch):
            config = _LaunchConfig(step.grid, action.block, action.shared_bytes)
            if action.overlaps:
                config.attributes, config.attribute_count = ctypes.addressof(_START_EARLY), 1
            base = ctypes.addressof(slots)
            pointers = (c_void_p * len(step.slots))(*(base + 8 * slot for slot in step.slots))
            arguments = byref(config), self._kernel(action), pointers, None
            issue = partial(driver.cuLaunchKernelEx, *arguments)

            def launch(stream: int) -> int:
                config.stream = stream
                return issue()

            return launch

        (destination, operand), (size,) = step.slots, step.grid
        if isinstance(action, Copy):
            function, second, count = driver.cuMemcpyAsync, c_void_p, size
        else:
            assert isinstance(action, Fill)
            function = getattr(driver, f"cuMemsetD{8 * action.pattern_size}Async")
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
