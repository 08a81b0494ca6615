"""What a kernel is given: views of memory, packed weights and numbers."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kernmill.runtime.dtypes import TensorType, WeightType
from kernmill.runtime.weights import layouts
from kernmill.templates.symbolic import Size, plain


@dataclass(eq=False)
class Storage:
    """A buffer of the caller's, which has a name, or else a temporary that IREE places."""

    dtype: str
    shape: tuple[Size, ...]
    name: str | None = None


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements."""

    storage: Storage
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @classmethod
    def whole(cls, storage: Storage) -> Self:
        return cls(storage, storage.shape, dense_strides(storage.shape))

    @property
    def dtype(self) -> str:
        return self.storage.dtype

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rows(self) -> Size:
        """The product of all sizes but the last."""
        return plain(math.prod(self.shape[:-1]))

    @property
    def size(self) -> Size:
        return plain(math.prod(self.shape))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == due for size, stride, due in axes)

    def insert_axes(self, axis: int, sizes: Sequence[Size]) -> Self:
        """New axes along which the view repeats."""
        return replace(
            self,
            shape=(*self.shape[:axis], *sizes, *self.shape[axis:]),
            strides=(*self.strides[:axis], *[0] * len(sizes), *self.strides[axis:]),
        )

    def drop_axes(self, start: int, stop: int) -> Self:
        """The view at index 0 of some axes."""
        return replace(
            self,
            shape=self.shape[:start] + self.shape[stop:],
            strides=self.strides[:start] + self.strides[stop:],
        )

    def broadcast_to(self, shape: Sequence[Size]) -> Self:
        view = self.drop_axes(0, max(0, len(self.shape) - len(shape)))  # Leading ones.
        view = view.insert_axes(0, shape[: len(shape) - len(view.shape)])
        strides = (0 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True))
        return replace(view, shape=tuple(shape), strides=tuple(strides))


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(plain(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def temporary(dtype: str, *shape: Size) -> View:
    return View.whole(Storage(dtype, tuple(map(plain, shape))))


class Real(NamedTuple):
    """An f32, as its bits: a number, or the symbol of a run-time value."""

    bits: Size

    @classmethod
    def of(cls, value: float) -> Self:
        return cls(struct.unpack("<I", struct.pack("<f", value))[0])


class Wide(NamedTuple):
    """An integer that may need more than the 32 bits of a size, as a stride does."""

    value: Size


@dataclass(frozen=True)
class Packed:
    """A quantized weight in the target's layout."""

    type: WeightType
    layout: str
    buffers: tuple[View, ...]

    @property
    def parts(self) -> dict[str, View]:
        """The buffers by name: "codes", "scales" and so on."""
        return dict(zip(layouts.buffer_types(self.type, self.layout), self.buffers, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape
