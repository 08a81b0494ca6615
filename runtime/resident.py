"""Vulkan and Metal devices, and arrays that stay on them between calls."""

import itertools
import math
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.call import arrays
from kernmill.runtime.call.arrays import Facts, Shape
from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import spirv

MAX_BYTES = 2**31 - 1  # SPIR-V's offsets have 32 bits.
_LOCAL, _DEFAULT = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_READABLE = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_MAPPED = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)
_SOFTWARE = ("llvmpipe", "swiftshader")

rt._binding.disable_leak_checker()  # An adapter may live as long as the process.


class Adapter(NamedTuple):
    name: str
    hal: Any

    @property
    def is_software(self) -> bool:
        return _is_software(self.name)

    def allocate(self, size: int) -> Any:
        return self.hal.allocator.allocate_buffer(_LOCAL, _DEFAULT, _in_words(size))

    def upload(self, host: Any) -> Any:
        data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        if spare := _in_words(data.nbytes) - data.nbytes:
            data = np.pad(data, (0, spare))
        return self.hal.allocator.allocate_buffer_copy(_LOCAL, _DEFAULT, self.hal, data)

    def download(self, buffer: Any, host: Any) -> None:
        staging = self.hal.allocator.allocate_buffer(_READABLE, _MAPPED, buffer.byte_length())
        self.copy(buffer, staging)
        mapped = staging.map()
        data = mapped.asarray([buffer.byte_length()], np.dtype(np.uint8))
        host[...] = data[: host.nbytes].view(host.dtype).reshape(host.shape)

    def copy(self, source: Any, destination: Any) -> None:
        semaphore = self.hal.create_semaphore(0)
        self.hal.queue_copy(source, destination, [], [(semaphore, 1)])
        rt.HalFence.create_at(semaphore, 1).wait()


def _in_words(size: int) -> int:
    if size > MAX_BYTES:
        raise UnsupportedError(f"a buffer on Vulkan or Metal holds under 2 GiB, not {size} bytes")
    return max(4, -(-size // 4) * 4)


def _is_software(name: str) -> bool:
    return any(word in name.lower() for word in _SOFTWARE)


def canonical(device: object) -> str | None:
    """As "vulkan:N" or "metal:N". None for any other kind of device."""
    kind, colon, number = str(device).partition(":")
    if kind not in spirv.DEVICES:
        return None
    if colon and not number.isdecimal():
        raise ArgumentError(f"device: expected {kind} or {kind}:N, got {device!r}")
    return f"{kind}:{int(number or 0)}"


@cache
def adapter(device: str) -> Adapter:
    return open_adapter(device)


def open_adapter(device: str) -> Adapter:
    """GPUs come before software adapters. Mesa's keeps a core busy for as long as it is open."""
    kind, _, number = device.partition(":")
    try:
        driver = rt.get_driver(kind)
        found = sorted(driver.query_available_devices(), key=lambda d: _is_software(d["name"]))
        if int(number) >= len(found):
            raise UnsupportedError(f"there is no device {device}: IREE finds {len(found)}")
        return Adapter(found[int(number)]["name"], driver.create_device(found[int(number)]))
    except (RuntimeError, ValueError) as why:
        raise UnsupportedError(f"IREE's runtime cannot open device {device}: {why}") from None


class _Family(arrays.Family):
    """On the host, as a `Weight` on its way there or back, its arrays are NumPy's."""

    def facts(self, array: Any) -> Facts:
        return array._facts

    def address(self, array: Any) -> int:
        return array._address

    def allocator(self, shape: Shape, dtype: str, device: str) -> Callable[[], Any]:
        if device == "cpu":
            return arrays.NUMPY.allocator(shape, dtype, device)
        facts = Facts(dtype, shape, arrays.dense_strides(shape), device)
        allocate = partial(adapter(device).allocate, math.prod(shape) * DTYPES[dtype].size)
        return lambda: ResidentArray(facts, allocate())

    def to_numpy(self, array: Any) -> Any:
        return array.numpy() if isinstance(array, ResidentArray) else array

    def from_numpy(self, host: Any, device: str) -> Any:
        return upload(host, device)


FAMILY: arrays.Family = _Family()
# The argument checks know an array by its address, so each gets one where no host memory is.
_ADDRESSES = itertools.count(2**64, 2**32)
_BY_ADDRESS: weakref.WeakValueDictionary[int, "ResidentArray"] = weakref.WeakValueDictionary()


class ResidentArray:
    """A dense array on a Vulkan or Metal device. `kernmill.upload` makes one, and so do calls."""

    _array_family = FAMILY

    def __init__(self, facts: Facts, buffer: Any) -> None:
        self._facts, self._buffer, self._address = facts, buffer, next(_ADDRESSES)
        _BY_ADDRESS[self._address] = self

    @property
    def shape(self) -> Shape:
        return self._facts.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(DTYPES[self._facts.dtype].long_name)

    @property
    def device(self) -> str:
        return self._facts.device

    def numpy(self) -> Any:
        """A copy on the host."""
        host = np.empty(self.shape, self.dtype)
        adapter(self.device).download(self._buffer, host)
        return host

    def __reduce__(self) -> tuple[Any, ...]:
        return upload, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<kernmill array {self._facts.dtype}{list(self.shape)} on {self.device}>"


def buffer_at(address: int) -> Any:
    return _BY_ADDRESS[address]._buffer


def upload(array: Any, device: str) -> ResidentArray:
    """Copy an array to "vulkan" or "metal", where calls then read and write it in place."""
    if (place := canonical(device)) is None:
        raise ArgumentError(f"device: expected 'vulkan' or 'metal', got {device!r}")
    family, facts = arrays.describe("array", array)
    if facts.dtype not in DTYPES or facts.device != "cpu" or arrays.is_wrapper(type(array)):
        found = f"{type(array).__name__} of {facts.dtype} on {facts.device}"
        raise ArgumentError(f"array: expected one of kernmill's dtypes on the cpu, got {found}")
    dense = Facts(facts.dtype, facts.shape, arrays.dense_strides(facts.shape), place)
    return ResidentArray(dense, adapter(place).upload(family.to_numpy(array)))
