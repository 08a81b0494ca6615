"""The few calls of AMD's HIP runtime that ours needs, through ctypes."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

from kernmill.errors import Error, UnsupportedError
from kernmill.runtime.artifact.manifest import KernelLaunch
from kernmill.runtime.drivers.gpu import Gpu, Queue

_LIBRARY = "libamdhip64.so"
_PROPERTIES_BYTES, _ARCH_NAME_AT = 1472, 1160  # In hipDeviceProp_tR0600.
_MULTIPROCESSOR_COUNT = 63
_CAPTURE_MODE_RELAXED = 2
# HIP's other functions are named as CUDA's are, with "hip" for "cu".
_NAMES = {
    "cuMemAlloc_v2": "hipMalloc",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuStreamDestroy_v2": "hipStreamDestroy",
    "cuCtxSynchronize": "hipDeviceSynchronize",
}


def _loaded_copies() -> list[str]:
    try:
        lines = Path("/proc/self/maps").read_text().splitlines()
    except OSError:
        return []
    return sorted({line.split(maxsplit=5)[5] for line in lines if f"/{_LIBRARY}" in line})


@cache
def driver() -> Any:
    """torch brings a copy of its own, and its streams mean nothing to another."""
    installed = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _LIBRARY)
    for name in (*_loaded_copies(), _LIBRARY, f"{_LIBRARY}.7", f"{_LIBRARY}.6", installed):
        with suppress(OSError):
            library = ctypes.CDLL(name)
            break
    else:
        raise UnsupportedError(f"this machine has no HIP runtime ({_LIBRARY})")
    if not hasattr(library, "hipGetDevicePropertiesR0600"):
        raise UnsupportedError(f"the HIP runtime {name} is older than ROCm 6")
    if code := library.hipInit(0):
        raise UnsupportedError(f"the HIP runtime finds no usable GPU (error {code})")
    library.hipGetErrorName.restype = ctypes.c_char_p
    return library


def check(code: int) -> None:
    if code:
        raise Error(f"the HIP runtime reports {driver().hipGetErrorName(code).decode()} ({code})")


class Device(Gpu):
    kind, dlpack_type = "hip", 10
    direction = (4,)  # hipMemcpyDefault
    check = staticmethod(check)

    def __init__(self, number: int) -> None:
        self.ordinal, count = number, c_int()
        check(driver().hipGetDeviceCount(byref(count)))
        if number >= count.value:  # A failed call would stay behind as torch's last error.
            raise UnsupportedError(f"this machine has no device cuda:{number}")
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        check(driver().hipGetDevicePropertiesR0600(properties, number))
        name = ctypes.string_at(ctypes.addressof(properties) + _ARCH_NAME_AT).decode()
        self.arch = name.partition(":")[0]  # Our code runs with xnack and sramecc on or off.
        check(driver().hipDeviceGetAttribute(byref(count), _MULTIPROCESSOR_COUNT, number))
        self.sms = count.value * (2 if self.arch.startswith("gfx1") else 1)  # RDNA counts pairs.
        self.status = self.new_status_block()
        self._images: list[bytes] = []  # HIP may go on reading one after it is loaded.

    @staticmethod
    def function(name: str) -> Callable[..., int]:
        return getattr(driver(), _NAMES.get(name, "hip" + name.removeprefix("cu")))

    @staticmethod
    def current_ordinal() -> int:
        current = c_int()
        check(driver().hipGetDevice(byref(current)))
        return current.value

    @contextmanager
    def current(self) -> Iterator[None]:
        mode, before = c_int(_CAPTURE_MODE_RELAXED), self.current_ordinal()
        check(driver().hipSetDevice(self.ordinal))
        driver().hipThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            driver().hipThreadExchangeStreamCaptureMode(byref(mode))
            driver().hipSetDevice(before)

    def current_test(self) -> Callable[[], bool]:
        current, own = c_int(), self.ordinal
        read = partial(driver().hipGetDevice, byref(current))
        return lambda: not read() and current.value == own

    def load(self, image: bytes) -> c_void_p:
        if len(copies := _loaded_copies()) > 1:
            raise UnsupportedError(
                f"this process has two HIP runtimes, {' and '.join(copies)}, so torch's streams"
                " cannot be followed: import torch before kernmill first uses a GPU"
            )
        self._images.append(image)
        return super().load(image)

    def launcher(
        self, kernel: c_void_p, launch: KernelLaunch, grid: tuple[int, ...], arguments: Any
    ) -> Queue:
        if any(blocks * size >> 32 for blocks, size in zip(grid, launch.block, strict=True)):
            raise UnsupportedError(
                f"{launch.kernel} would need {grid} blocks of {launch.block} threads, and HIP"
                " launches fewer than 2^32 threads along an axis: split the call"
            )
        # No dynamic shared memory: IREE's driver has none, so each kernel declares its own.
        issue = partial(driver().hipModuleLaunchKernel, kernel, *grid, *launch.block, 0)
        return lambda stream: issue(c_void_p(stream), arguments, None)
