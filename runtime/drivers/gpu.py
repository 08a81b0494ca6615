"""What the runtime asks of a GPU's driver. cuda.py and hip.py give what differs between them."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import byref, c_size_t, c_void_p
from typing import Any, ClassVar

from kernmill.runtime.artifact.manifest import KernelLaunch

STATUS_BYTES = 64
Queue = Callable[[int], int]  # Puts a step on a stream, and returns the driver's status.


class Gpu(ABC):
    kind: ClassVar[str]  # The `device` of its targets, and the name of IREE's driver for it.
    dlpack_type: ClassVar[int]
    direction: ClassVar[tuple[int, ...]] = ()  # What a copy takes after its size.
    ordinal: int
    arch: str  # The chip: "sm_90" or "gfx942".
    sms: int  # Its streaming multiprocessors, which AMD calls compute units.
    status: int  # The address of its status block.

    @abstractmethod
    def __init__(self, number: int) -> None: ...

    @staticmethod
    @abstractmethod
    def function(name: str) -> Callable[..., int]:
        """The driver's function that CUDA knows by this name."""

    @staticmethod
    @abstractmethod
    def check(code: int) -> None:
        """Raise for a status of the driver that is an error."""

    @staticmethod
    @abstractmethod
    def current_ordinal() -> int:
        """The thread's current device, or else the first."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make the device current, and allow set-up calls while a graph is being captured."""

    @abstractmethod
    def current_test(self) -> Callable[[], bool]:
        """A quick test, for one thread at a time, of whether the device is current already."""

    @abstractmethod
    def launcher(
        self, kernel: c_void_p, launch: KernelLaunch, grid: tuple[int, ...], arguments: Any
    ) -> Queue:
        """`arguments` is an array of the addresses from which each launch reads its arguments."""

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self.function(name)(*arguments))

    def new_status_block(self) -> int:
        # Cleared on a stream of its own: the default one would invalidate a running capture.
        address, stream = c_void_p(), c_void_p()
        with self.current():
            self.call("cuMemAlloc_v2", byref(address), c_size_t(STATUS_BYTES))
            self.call("cuStreamCreate", byref(stream), 1)  # 1: non-blocking
            self.call("cuMemsetD8Async", address, 0, c_size_t(STATUS_BYTES), stream)
            self.call("cuStreamSynchronize", stream)
            self.call("cuStreamDestroy_v2", stream)
        return address.value or 0

    def synchronize(self) -> None:
        with self.current():
            self.call("cuCtxSynchronize")

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy to or from the host, after all queued work and before any more."""
        arguments = c_void_p(destination), c_void_p(source), c_size_t(size), *self.direction
        with self.current():
            self.call("cuCtxSynchronize")
            self.call("cuMemcpy", *arguments)
            self.call("cuCtxSynchronize")

    def load(self, image: bytes) -> c_void_p:
        """Load machine code for good: a captured graph may use it at any later time."""
        with self.current():  # Python ends all bytes with the null that PTX needs.
            self.call("cuModuleLoadData", byref(module := c_void_p()), image)
        return module

    def kernel(self, module: c_void_p, name: str, shared_bytes: int) -> c_void_p:
        with self.current():
            self.call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
        return function

    def copier(self) -> Callable[..., int]:
        copy, direction = self.function("cuMemcpyAsync"), self.direction
        return lambda to, source, size, stream: copy(to, source, size, *direction, stream)

    def filler(self, bits: int) -> Callable[..., int]:
        """The driver's function of (destination, pattern, count, stream)."""
        return self.function(f"cuMemsetD{bits}Async")

    def chips(self) -> frozenset[str]:
        """Those whose machine code it runs."""
        return frozenset([self.arch])

    def sms_of(self, stream: int) -> int:
        """Those that a stream's kernels may use."""
        return self.sms

    def take_status(self) -> int:
        """Wait for the device, then read and clear its status word."""
        word, zero = ctypes.c_uint32(), ctypes.c_uint32()
        self.copy(ctypes.addressof(word), self.status, 4)
        if word.value:
            self.copy(self.status, ctypes.addressof(zero), 4)
        return word.value
