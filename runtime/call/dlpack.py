"""Reads and makes DLPack capsules. IREE's own importer takes only dense, aligned tensors."""

import ctypes
from typing import Any, NamedTuple

from kernmill.errors import ArgumentError
from kernmill.runtime.drivers import devices
from kernmill.runtime.drivers.gpu import Gpu
from kernmill.runtime.dtypes import DTYPES

CPU = 1
_READ_ONLY = 1
_LEGACY_NAME = b"dltensor"
_DTYPE_NAMES = {(dtype.dlpack_code, 8 * dtype.size): name for name, dtype in DTYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("owner", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_name_of = _python("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_pointer_of = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_allocate = _python("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)
_FREE = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value  # It needs no GIL.
_new_capsule = _python(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


class Export(NamedTuple):
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None: dense.
    device: str
    writable: bool


def read(producer: Any) -> Export:
    """Describe a producer's memory, which stays valid for as long as the producer lives."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError) as why:
        raise ArgumentError(f"{type(producer).__name__} cannot share its memory: {why}") from why
    name = _name_of(capsule)
    managed = (_Legacy if name == _LEGACY_NAME else _Versioned).from_address(
        _pointer_of(capsule, name)
    )
    t = managed.tensor
    return Export(
        address=t.data + t.byte_offset,
        dtype=_DTYPE_NAMES.get((t.code, t.bits * t.lanes), f"<DLPack type {t.code}/{t.bits}>"),
        shape=tuple(t.shape[: t.rank]),
        strides=tuple(t.strides[: t.rank]) if t.strides else None,
        device=_device_of(t),
        writable=not getattr(managed, "flags", 0) & _READ_ONLY,
    )


def _device_of(tensor: _Tensor) -> str:
    if tensor.device_type == CPU:
        return "cpu"
    if tensor.device_type == devices.maker().dlpack_type:
        return f"cuda:{tensor.device_id}"
    return f"<DLPack device {tensor.device_type}>"


def gpu_bytes(address: int, size: int, gpu: Gpu) -> Any:
    """Borrowed device memory as a capsule, for one importer.

    That frees the description when it likes, which for IREE's HIP driver is later, on a thread of
    its own.
    """
    block = _allocate(ctypes.sizeof(_Legacy) + 8)
    shape = (ctypes.c_int64 * 1).from_address(block + ctypes.sizeof(_Legacy))
    shape[0] = size
    managed = _Legacy.from_address(block)
    managed.tensor = _Tensor(address, gpu.dlpack_type, gpu.ordinal, 1, 1, 8, 1, shape)
    managed.owner, managed.deleter = None, _FREE
    return _new_capsule(block, _LEGACY_NAME, None)
