"""Packed weights for the adapters that are handed raw tensors at every call."""

import ctypes
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernmill.errors import ArgumentError
from kernmill.runtime import devices
from kernmill.runtime.status import slow_path
from kernmill.runtime.weight import Weight

_Made = TypeVar("_Made")
_SAMPLE = 32
_MOST_WASTED = 100


@dataclass
class _Entry:
    contents: list[Any]
    made: Any
    watchers: list[Any]  # Weak references, which drop the entry with any of its tensors' storage.
    reused: bool = False


_CACHE: dict[Hashable, _Entry] = {}
_WASTED = Counter[Hashable]()  # Entries that served one call, by builder and shape.
_BUILDING = threading.RLock()


def packed(build: Callable[..., _Made], *tensors: Tensor | None, **options: Hashable) -> _Made:
    """`build(*tensors, **options)`, kept until one of the tensors changes or is freed.

    Equal views of one storage share it. `build` must be the same object at every call, and its
    result must not hold on to the tensors. A `Weight` comes back packed for its device.
    """
    given = [tensor for tensor in tensors if tensor is not None]
    key = build, *map(_place, tensors), *options.items()
    contents = [_contents(tensor) for tensor in given]
    if (entry := _CACHE.get(key)) and entry.contents == contents:
        entry.reused = True
        return entry.made
    if devices.is_capturing(str(given[0].device)):
        raise ArgumentError(
            "a weight cannot be packed while a CUDA graph is being captured:"
            " call the op on it once beforehand"
        )
    if _WASTED[kind := (build, given[0].shape)] >= _MOST_WASTED:
        del _WASTED[kind]
        slow_path(
            f"a weight {list(given[0].shape)} is repacked again and again, since it or its scales"
            " are new tensors at each call: keep them, and pass the same ones"
        )

    # The defaults outlast the module's globals when Python exits.
    def drop(_: object, cache: Any = _CACHE, wasted: Any = _WASTED) -> None:
        if (dropped := cache.pop(key, None)) and not dropped.reused:
            wasted[kind] += 1

    with _BUILDING:
        if (entry := _CACHE.get(key)) and entry.contents == contents:
            return entry.made
        made: Any = build(*tensors, **options)
        if isinstance(made, Weight):
            made = _refilled(entry.made if entry else None, made.to(made.device))
        watchers = [weakref.ref(tensor.untyped_storage(), drop) for tensor in given]
        _CACHE[key] = _Entry(contents, made, watchers)
    return made


def _place(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"expected a tensor, got {type(tensor).__name__}")
    storage = id(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _contents(tensor: Tensor) -> tuple[Any, ...]:
    """torch counts writes, but not those through `.data` or to an inference tensor.

    On a CPU a sample of the bytes also shows that such a write has put in another weight.
    """
    version = None if tensor.is_inference() else tensor._version
    if not (tensor.is_cpu and tensor.numel()):
        return version, tensor.data_ptr()
    count = tensor.numel() if 0 not in tensor.stride() else 1
    size = min(count * tensor.element_size(), _SAMPLE)
    return version, ctypes.string_at(tensor.data_ptr(), size)


def _refilled(old: Weight | None, new: Weight) -> Weight:
    """A captured graph still reads the old buffers, so they take the new values if they can."""
    if old is None or old.descriptor != new.descriptor:
        return new
    with torch.inference_mode():  # In which they may have been made.
        for target, source in zip(old.buffers, new.buffers, strict=True):
            target.copy_(source)
    return old
