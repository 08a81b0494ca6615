"""The few calls of NVIDIA's driver that the runtime needs, through ctypes."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache, partial
from typing import Any

from kernmill.errors import Error, UnsupportedError
from kernmill.runtime.artifact.manifest import KernelLaunch
from kernmill.runtime.drivers.gpu import Gpu, Queue

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_SM_RESOURCE = 1
_MAX_DYNAMIC_SHARED_BYTES = 8
_CAPTURE_MODE_RELAXED = 2
# CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, padding, and its value of 64 bytes.
_PDL = (c_uint * 18)(6, 0, 1)
# Cubins run on later chips of their generation, except on Tegra and if built for an "a" chip.
_OLDER_CHIPS = {"sm_86": ("sm_80",), "sm_89": ("sm_80", "sm_86"), "sm_103": ("sm_100",)}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _SmResource(ctypes.Structure):
    _fields_ = (("header", c_uint * 24), ("count", c_uint), ("rest", c_uint * 39))


@cache
def driver() -> Any:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnsupportedError("this machine has no NVIDIA driver (libcuda.so.1)") from None
    if code := library.cuInit(0):
        raise UnsupportedError(f"the NVIDIA driver finds no usable GPU (error {code})")
    return library


def check(code: int) -> None:
    if code:
        name = ctypes.c_char_p()
        driver().cuGetErrorName(code, byref(name))
        raise Error(f"the CUDA driver reports {(name.value or b'an error').decode()} ({code})")


def version() -> tuple[int, int]:
    """The latest CUDA that the driver supports."""
    check(driver().cuDriverGetVersion(byref(number := c_int())))
    return number.value // 1000, number.value % 1000 // 10


def outdated(tools: Mapping[str, str | None]) -> str | None:
    """Why the driver cannot load what these versions of the tools build, if it cannot."""
    major, minor = version()
    old = f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}"
    if major < 13 and str(tools.get("nvidia-cuda-nvrtc")).startswith("13."):
        return (
            f"{old}, and kernels from NVRTC 13 need driver 580 or later. Update it, or install"
            " torch built for CUDA 12, run `kernmill cache prune --all` and build again"
        )
    if (major, minor) < (12, 4):  # For the PTX of generated code, and to ask about green contexts.
        return f"{old}, and kernmill needs CUDA 12.4, which is driver 550 or later"
    return None


class Device(Gpu):
    """A GPU's primary context, which torch shares, and its status word."""

    kind, dlpack_type = "cuda", 2
    check = staticmethod(check)

    def __init__(self, number: int) -> None:
        self.ordinal, self._handle, self.context = number, c_int(), c_void_p()
        if driver().cuDeviceGet(byref(self._handle), number):
            raise UnsupportedError(f"this machine has no device cuda:{number}")
        self.arch = f"sm_{self._attribute(_CAPABILITY_MAJOR)}{self._attribute(_CAPABILITY_MINOR)}"
        self.sms = self._attribute(_MULTIPROCESSOR_COUNT)
        check(driver().cuDevicePrimaryCtxRetain(byref(self.context), self._handle))
        self.status = self.new_status_block()

    @staticmethod
    def function(name: str) -> Callable[..., int]:
        return getattr(driver(), name)

    def _attribute(self, which: int) -> int:
        value = c_int()
        check(driver().cuDeviceGetAttribute(byref(value), which, self._handle))
        return value.value

    def chips(self) -> frozenset[str]:
        return frozenset([self.arch, *_OLDER_CHIPS.get(self.arch, ())])

    def sms_of(self, stream: int) -> int:
        green = c_void_p()  # It stays null outside green contexts, and in a thread without any.
        driver().cuStreamGetGreenCtx(c_void_p(stream), byref(green))
        if not green:
            return self.sms
        check(driver().cuGreenCtxGetDevResource(green, byref(own := _SmResource()), _SM_RESOURCE))
        return own.count

    @staticmethod
    def current_ordinal() -> int:
        context, ordinal = c_void_p(), c_int()
        driver().cuCtxGetCurrent(byref(context))
        if context.value:  # Without one, this call would fail, and compute-sanitizer report it.
            check(driver().cuCtxGetDevice(byref(ordinal)))
        return ordinal.value

    @contextmanager
    def current(self) -> Iterator[None]:
        mode = c_int(_CAPTURE_MODE_RELAXED)
        check(driver().cuCtxPushCurrent_v2(self.context))
        driver().cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            driver().cuThreadExchangeStreamCaptureMode(byref(mode))
            driver().cuCtxPopCurrent_v2(byref(c_void_p()))

    def current_test(self) -> Callable[[], bool]:
        context, own = c_void_p(), self.context.value
        read = partial(driver().cuCtxGetCurrent, byref(context))

        def is_current() -> bool:
            """A green context must stay current, since its default stream is its own."""
            if read() or not context:
                return False
            return context.value == own or self.current_ordinal() == self.ordinal

        return is_current

    def kernel(self, module: c_void_p, name: str, shared_bytes: int) -> c_void_p:
        function = super().kernel(module, name, shared_bytes)
        with self.current():
            check(driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        return function

    def launcher(
        self, kernel: c_void_p, launch: KernelLaunch, grid: tuple[int, ...], arguments: Any
    ) -> Queue:
        config = _LaunchConfig(grid, launch.block, launch.shared_bytes)
        if launch.overlaps:
            config.attributes, config.attribute_count = ctypes.addressof(_PDL), 1
        issue = partial(driver().cuLaunchKernelEx, byref(config), kernel, arguments, None)

        def queue(stream: int) -> int:
            config.stream = stream
            return issue()

        return queue
