"""Runs CUDA and HIP artifacts through IREE's own driver: the route without torch.

That driver has a stream of its own, so a call waits for the device before and after it runs.
"""

import ctypes
import math
import threading
from functools import cache
from typing import Any

import iree.runtime as rt

from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.call import dlpack
from kernmill.runtime.call.check import Layout, Run
from kernmill.runtime.drivers import devices, hip
from kernmill.runtime.drivers.gpu import STATUS_BYTES, Gpu
from kernmill.runtime.dtypes import DTYPES
from kernmill.runtime.executors import vm

_ELEMENT_TYPES = {
    "f32": "FLOAT_32",
    "f16": "FLOAT_16",
    "bf16": "BFLOAT_16",
    "i8": "SINT_8",
    "i16": "SINT_16",
    "i32": "SINT_32",
    "i64": "SINT_64",
    "u8": "UINT_8",
    "bool": "BOOL_8",
}


@cache
def _device(gpu: Gpu) -> Any:
    if gpu.kind == "hip":  # By itself IREE looks for one name only, which torch's copy may lack.
        rt.flags.parse_flags(f"--hip_dylib_path=file:{hip.driver()._name}")
    driver = rt.get_driver(gpu.kind)
    device = driver.create_device(driver.query_available_devices()[gpu.ordinal])
    if gpu.kind == "hip":  # Never freed: at exit, a buffer that went after it would crash.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    return device


def _allocate(size: int, gpu: Gpu) -> Any:
    with gpu.current():
        return _device(gpu).allocator.allocate_buffer(vm.MEMORY, vm.USAGE, max(size, 1))


class DeviceArray:
    """A result on a GPU, which any library takes over with its `from_dlpack`."""

    def __init__(self, shape: tuple[int, ...], dtype: str, gpu: Gpu) -> None:
        if dtype not in _ELEMENT_TYPES:
            raise UnsupportedError(
                f"a result of {dtype} on a GPU needs torch tensors as arguments, or to be passed in"
            )
        self.shape, self.dtype, self._gpu = shape, dtype, gpu
        buffer = _allocate(math.prod(shape) * DTYPES[dtype].size, gpu)
        element = getattr(rt.HalElementType, _ELEMENT_TYPES[dtype])
        self._view = rt.HalBufferView(buffer, shape, element)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._gpu.dlpack_type, self._gpu.ordinal

    def __dlpack__(self, **options: object) -> Any:
        """The array is complete when its call returns, so the consumer's stream need not wait."""
        return _device(self._gpu).create_dlpack_capsule(self._view, *self.__dlpack_device__())


class IreeGpuExecutor:
    def __init__(self, artifact: Artifact, device: Gpu) -> None:
        self._artifact, self._gpu, self._lock = artifact, device, threading.Lock()
        with device.current():
            self._module = vm.Module(artifact, _device(device))
        self._scratch = _allocate(1, device)

    def prepare(self, entry: str, layout: Layout) -> Run:
        signature = self._artifact.manifest.entries[entry]
        spans = vm.spans(signature, layout)
        fixed = [*layout.fixed.values(), *[self._gpu.sms] * signature.takes_sms]

        def run(inputs: list[int]) -> None:
            if devices.is_capturing(layout.device):
                raise UnsupportedError(
                    f"{entry}: IREE's {self._gpu.kind.upper()} driver cannot be captured in a"
                    " graph; pass torch tensors, and load the library without driver='iree'"
                )
            ranges = [(self._gpu.status, STATUS_BYTES), *((inputs[i], n) for i, n in spans)]
            borrowed = [dlpack.gpu_bytes(*span, self._gpu) for span in ranges]
            self._gpu.synchronize()
            with self._lock, self._gpu.current():
                self._invoke(vm.function_name(entry), borrowed, [*inputs, *fixed])

        return run

    def _invoke(self, function: str, borrowed: list[Any], integers: list[int]) -> None:
        device = _device(self._gpu)
        status, *spans = (device.from_dlpack_capsule(each).get_buffer() for each in borrowed)
        needed = self._module.scratch_bytes(function, [status, self._scratch, *spans], integers)
        if needed > self._scratch.byte_length():
            self._scratch = _allocate(needed, self._gpu)
        self._module.invoke(function, [status, self._scratch, *spans], integers)
