"""A `Weight` on its way through transformers' conversions, which rename, join and split tensors."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernmill import formats
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._checkpoint import Unread
from kernmill.runtime.weight import Weight


@dataclass(frozen=True)
class Packed:
    """It stays packed while whole rows move. Whatever else is done to it is done to its values.

    A stack is [E, N, K] however its module stores it, so transposing one changes nothing.
    """

    weight: Weight
    act_quant: str | None = None
    is_transposed: bool = False
    dtype = torch.float32
    device = torch.device("cpu")

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.weight.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def to(self, *args: Any, **kwargs: Any) -> "Packed":
        return self

    contiguous = to

    def squeeze(self, dim: int) -> Any:
        return (
            self[0] if (dim, self.dim(), self.shape[0]) == (0, 3, 1) else self.dense().squeeze(dim)
        )

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (slice(start=None, stop=None, step=None), Tensor() as columns) if self.dim() == 2:
                return self._with_columns(columns)
        return replace(self, weight=self.weight[index])

    def _with_columns(self, columns: Tensor) -> Any:
        kind, order = self.weight._type, columns.argsort()
        if kind.extras or not torch.equal(columns[order], torch.arange(kind.shape[1])):
            return self.dense()[:, columns]
        buffers = *self.weight.buffers, order[None].int()
        return replace(
            self, weight=Weight(replace(kind, permuted=True), self.weight.layout, buffers)
        )

    def dense(self) -> Tensor:
        if self.is_transposed:
            raise UnsupportedError("these quantized experts need a conversion that kernmill lacks")
        warnings.warn(f"{self.weight._type} is expanded, to be converted or joined", stacklevel=1)
        return self.weight.dequantize()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return self.dim() if name == "ndim" else getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Packed | Tensor)]
        is_alike = len({getattr(each, "act_quant", id(each)) for each in given}) == 1
        if is_alike and func in _MOVES and (moved := _MOVES[func](*args, **kwargs)) is not None:
            return moved
        args, kwargs = tree_map_only(Packed, Packed.dense, (args, kwargs))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Lazy:
    """An entry of a state dict, which transformers reads as `entry[...]`."""

    read: Callable[[], tuple[Any, str | None]]  # As an `Item`'s.

    def __getitem__(self, _: Any) -> Any:
        value, act_quant = self.read()
        if isinstance(value, Unread):
            raise UnsupportedError(value.why)
        return Packed(value, act_quant) if isinstance(value, Weight) else value


def _joined(join: Any, pieces: list[Packed]) -> Packed | None:
    try:
        return replace(pieces[0], weight=join([piece.weight for piece in pieces]))
    except ArgumentError:  # No encoding holds them all.
        return None


def _stack(pieces: list[Packed], dim: int = 0) -> Packed | None:
    return _joined(formats.stack, pieces) if dim == 0 else None


def _cat(pieces: list[Packed], dim: int = 0) -> Packed | None:
    is_rows = dim % pieces[0].dim() == pieces[0].dim() - 2 and not pieces[0].is_transposed
    return _joined(formats.cat, pieces) if is_rows else None


def _chunk(whole: Packed, chunks: int, dim: int = 0) -> tuple[Packed, ...] | None:
    if (dim := dim % whole.dim()) == whole.dim() - 1 or whole.is_transposed:
        return None
    step, before = -(-whole.shape[dim] // chunks), [slice(None)] * dim
    return tuple(whole[*before, n : n + step] for n in range(0, whole.shape[dim], step))


def _transpose(whole: Packed, dim0: int, dim1: int) -> Packed | None:
    is_stack = whole.dim() == 3 and {dim0 % 3, dim1 % 3} == {1, 2}
    return replace(whole, is_transposed=True) if is_stack else None


_MOVES: dict[Any, Any] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.chunk: _chunk,
    torch.transpose: _transpose,
}
