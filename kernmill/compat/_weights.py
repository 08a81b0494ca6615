"""Packed weights for the adapters that are handed raw tensors at every call."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kernmill.errors import ArgumentError
from kernmill.runtime import arrays, devices, forks
from kernmill.runtime.status import slow_path
from kernmill.runtime.weight import Weight

_Made = TypeVar("_Made")
_FIRST, _SPREAD, _SMALL = 32, 64, 256  # Counts of elements: see `_sampled`.
_MOST_WASTED = 100


class _Witness:
    """Tells whether a tensor has been written, and does not keep it alive.

    torch counts writes, but not those through `.data`, to an inference tensor or by a kernel. On a
    CPU a sample of the elements shows those too, if they put in another weight, shard or expert.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._stamp = _stamp(tensor)
        self._memory, self._places = np.empty(0), np.empty(0, np.intp)
        if tensor.is_cpu and tensor.numel():
            self._places, size = _sampled(tensor), tensor.element_size()
            facts = arrays.Facts("u8", (size * (int(self._places.max()) + 1),), (1,), "cpu")
            self._memory = arrays.view_of(tensor.data_ptr(), facts).view(f"u{size}")
        self._sample = self._memory[self._places].tobytes()

    def holds_for(self, tensor: Tensor) -> bool:
        # The stamp comes first: the memory is there only while the address stays.
        same = _stamp(tensor) == self._stamp
        return same and self._memory[self._places].tobytes() == self._sample


def _stamp(tensor: Tensor) -> tuple[int | None, int]:
    return None if tensor.is_inference() else tensor._version, tensor.data_ptr()


def _sampled(tensor: Tensor) -> Any:
    """The offsets of all of a small tensor, or else of its first elements and of its diagonal.

    That crosses every 64th of each axis, and each expert twice.
    """
    axes = sorted(zip(tensor.stride() or [1], tensor.shape or [1], strict=True), reverse=True)
    strides, sizes = np.array(axes).T
    first = np.arange(tensor.numel() if tensor.numel() <= _SMALL else _FIRST)
    count = max(_SPREAD, 2 * len(tensor)) if tensor.dim() > 2 else _SPREAD
    diagonal = (2 * np.arange(count)[:, None] + 1) * sizes // (2 * count)
    return np.unique(np.vstack([np.stack(np.unravel_index(first, sizes), 1), diagonal]) @ strides)


@dataclass
class _Entry:
    made: Any
    witnesses: list[_Witness]
    watchers: list[Any]  # Weak references, which drop the entry with any of its tensors' storage.
    repeats: int  # How many before it, for the same tensors, served one call each.
    reused: bool = False
    stale: bool = False

    def serves(self, tensors: list[Tensor]) -> bool:
        return not self.stale and all(map(_Witness.holds_for, self.witnesses, tensors))


_CACHE: dict[Hashable, _Entry] = {}
_WASTED = Counter[Hashable]()  # Entries that served one call, by builder and shape.
_BUILDING = forks.lock()


def weights_changed() -> None:
    """Have the adapters repack each weight at its next use, after writes that they may not see."""
    with _BUILDING:
        for entry in list(_CACHE.values()):
            entry.stale = True


def packed(build: Callable[..., _Made], *tensors: Tensor | None, **options: Hashable) -> _Made:
    """`build(*tensors, **options)`, kept until one of the tensors changes or is freed.

    Equal views of one storage share it. `build` must be the same object at every call, and its
    result must not hold on to the tensors. A `Weight` comes back packed for its device.
    """
    given = [tensor for tensor in tensors if tensor is not None]
    key = build, *map(_place, tensors), *options.items()
    if (entry := _CACHE.get(key)) and entry.serves(given):
        entry.reused = True
        return entry.made
    if devices.is_capturing(str(given[0].device)):
        raise ArgumentError(
            "a weight cannot be packed while a CUDA graph is being captured:"
            " call the op on it once beforehand"
        )
    repeats = entry.repeats + 1 if entry and not entry.reused else 0
    if _WASTED[kind := (build, given[0].shape)] >= _MOST_WASTED or repeats == _MOST_WASTED:
        del _WASTED[kind]
        slow_path(
            f"a weight {list(given[0].shape)} is repacked again and again, since it or its scales"
            " are new or written at each call: keep them, and pass the same ones"
        )

    # The defaults outlast the module's globals when Python exits.
    def drop(_: object, cache: Any = _CACHE, wasted: Any = _WASTED) -> None:
        if (dropped := cache.pop(key, None)) and not dropped.reused:
            wasted[kind] += 1

    with _BUILDING:
        if (entry := _CACHE.get(key)) and entry.serves(given):
            return entry.made
        made: Any = build(*tensors, **options)
        if isinstance(made, Weight):
            made = _refilled(entry.made if entry else None, made.to(made.device))
        watchers = [weakref.ref(tensor.untyped_storage(), drop) for tensor in given]
        _CACHE[key] = _Entry(made, [*map(_Witness, given)], watchers, repeats)
    return made


def _place(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    storage = id(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _refilled(old: Weight | None, new: Weight) -> Weight:
    """A captured graph still reads the old buffers, so they take the new values if they can."""
    if old is None or old.descriptor != new.descriptor:
        return new
    with torch.inference_mode():  # In which they may have been made.
        for target, source in zip(old.buffers, new.buffers, strict=True):
            target.copy_(source)
    return old
