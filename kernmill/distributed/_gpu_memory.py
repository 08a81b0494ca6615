"""GPU memory that the ranks of a host share, by CUDA's IPC."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_size_t, c_void_p

from torch import Tensor

from kernmill.distributed import _link
from kernmill.runtime.drivers import cuda, devices
from kernmill.templates.comm import GEOMETRY

REGION_BYTES, HANDLE_BYTES = GEOMETRY["cuda"].region_bytes, 64
_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * HANDLE_BYTES),)


def _current(device: str) -> AbstractContextManager[None]:
    return devices.nvidia_gpu(device, "memory that ranks share").current()


def allocate(device: str, size: int) -> tuple[int, bytes]:
    """Zeroed memory, and the handle by which another process opens it."""
    address, handle = c_void_p(), _Handle()
    with _current(device):
        driver = cuda.driver()
        cuda.check(driver.cuMemAlloc_v2(byref(address), c_size_t(size)))
        cuda.check(driver.cuMemsetD8_v2(address, 0, c_size_t(size)))
        cuda.check(driver.cuCtxSynchronize())
        cuda.check(driver.cuIpcGetMemHandle(byref(handle), address))
    return address.value or 0, bytes(handle)


def open_handle(device: str, handle: bytes) -> int:
    address, given = c_void_p(), _Handle.from_buffer_copy(handle)
    with _current(device):
        cuda.check(cuda.driver().cuIpcOpenMemHandle_v2(byref(address), given, _ENABLE_PEER_ACCESS))
    return address.value or 0


def close_handle(device: str, address: int) -> None:
    with _current(device):
        cuda.check(cuda.driver().cuCtxSynchronize())
        cuda.check(cuda.driver().cuIpcCloseMemHandle(c_void_p(address)))


def room(device: str, address: int) -> int:
    """The bytes from an address to the end of its allocation."""
    start, size = c_void_p(), c_size_t()
    with _current(device):
        find = cuda.driver().cuMemGetAddressRange_v2
        cuda.check(find(byref(start), byref(size), c_void_p(address)))
    return (start.value or 0) + size.value - address


def free(device: str, address: int) -> None:
    with _current(device):
        cuda.check(cuda.driver().cuMemFree_v2(c_void_p(address)))


def link(device: str, rank: int, regions: Sequence[int], timeout: float) -> Tensor:
    return _link.make(rank, [(address, _link.UNWATCHED) for address in regions], timeout, device)
