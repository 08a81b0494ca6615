"""The few calls of NVIDIA's driver that the runtime needs, through ctypes."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from kernmill.errors import ArgumentError, Error, UnsupportedError

STATUS_BYTES = 64
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
_CAPTURE_MODE_RELAXED = 2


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


def ordinal(name: str) -> int:
    """The number of "cuda:1". Plain "cuda" is the thread's current device, or else the first."""
    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdigit()):
        raise ArgumentError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if colon:
        return int(number)
    current = c_int()
    return 0 if driver().cuCtxGetDevice(byref(current)) else current.value


class Device:
    """A GPU's primary context, which torch shares, and its status word."""

    def __init__(self, number: int) -> None:
        self.ordinal, self._handle, self.context = number, c_int(), c_void_p()
        if driver().cuDeviceGet(byref(self._handle), number):
            raise UnsupportedError(f"this machine has no device cuda:{number}")
        self.arch = f"sm_{self._attribute(_CAPABILITY_MAJOR)}{self._attribute(_CAPABILITY_MINOR)}"
        check(driver().cuDevicePrimaryCtxRetain(byref(self.context), self._handle))
        self.status = self._new_status_block()

    def _attribute(self, which: int) -> int:
        value = c_int()
        check(driver().cuDeviceGetAttribute(byref(value), which, self._handle))
        return value.value

    def _new_status_block(self) -> int:
        # Cleared on a stream of its own: the default one would invalidate a running capture.
        address, stream = c_void_p(), c_void_p()
        with self.current():
            check(driver().cuMemAlloc_v2(byref(address), c_size_t(STATUS_BYTES)))
            check(driver().cuStreamCreate(byref(stream), 1))  # 1: non-blocking
            check(driver().cuMemsetD8Async(address, 0, c_size_t(STATUS_BYTES), stream))
            check(driver().cuStreamSynchronize(stream))
            check(driver().cuStreamDestroy_v2(stream))
        return address.value or 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, and allow set-up calls while a graph is being captured."""
        mode = c_int(_CAPTURE_MODE_RELAXED)
        check(driver().cuCtxPushCurrent_v2(self.context))
        driver().cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            driver().cuThreadExchangeStreamCaptureMode(byref(mode))
            driver().cuCtxPopCurrent_v2(byref(c_void_p()))

    def synchronize(self) -> None:
        with self.current():
            check(driver().cuCtxSynchronize())

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy to or from the host, after all queued work and before any more."""
        with self.current():
            check(driver().cuCtxSynchronize())
            check(driver().cuMemcpy(c_void_p(destination), c_void_p(source), c_size_t(size)))
            check(driver().cuCtxSynchronize())

    def take_status(self) -> int:
        """Wait for the device, then read and clear its status word."""
        word, zero = ctypes.c_uint32(), ctypes.c_uint32()
        self.copy(ctypes.addressof(word), self.status, 4)
        if word.value:
            self.copy(self.status, ctypes.addressof(zero), 4)
        return word.value

    def load(self, image: bytes) -> c_void_p:
        """Load a cubin or PTX for good: a captured graph may use it at any later time."""
        module = c_void_p()
        with self.current():
            check(driver().cuModuleLoadData(byref(module), image + b"\0"))
        return module

    def kernel(self, module: c_void_p, name: str, shared_bytes: int) -> c_void_p:
        function = c_void_p()
        with self.current():
            check(driver().cuModuleGetFunction(byref(function), module, name.encode()))
            check(driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        return function


DEVICES: dict[int, Device] = {}
_LOCK = threading.Lock()


def device(name: str) -> Device:
    number = ordinal(name)
    with _LOCK:
        if number not in DEVICES:
            DEVICES[number] = Device(number)
        return DEVICES[number]
