"""The collectives' ops, for tensors of any shape."""

import math

import torch
from torch import Tensor

from kernmill import ops
from kernmill.errors import ArgumentError


def all_reduce(x: Tensor, link: Tensor, out: Tensor) -> None:
    if x.dim() == 0:
        x, out = x[None], out[None]
    ops._all_reduce(x, link, out=out)


def gathering(x: Tensor, dim: int, ranks: int, out: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """x as [rows, width], the result as [rows, ranks, width], and the result."""
    if type(dim) is not int or not -x.dim() <= dim < x.dim():
        raise ArgumentError(f"all_gather: dim: expected an axis of {list(x.shape)}, got {dim!r}")
    shape = list(x.shape)
    rows, width = math.prod(shape[:dim]), math.prod(shape[dim:])
    shape[dim] *= ranks
    if out is None:
        out = x.new_empty(shape)
    else:
        check_out("all_gather", out, x, shape)
    try:
        parts = out.view(rows, ranks, width)
    except RuntimeError:
        raise ArgumentError(
            f"all_gather: out: expected no gaps but before axis {dim}, got strides {out.stride()}"
        ) from None
    return x.reshape(rows, width), parts, out


def check_out(name: str, out: Tensor, x: Tensor, shape: list[int]) -> None:
    if not isinstance(out, Tensor):
        raise ArgumentError(f"{name}: out: expected a torch tensor, got {type(out).__name__}")
    if list(out.shape) != shape or out.dtype != x.dtype or out.device != x.device:
        raise ArgumentError(
            f"{name}: out: expected {x.dtype} {shape} on {x.device},"
            f" got {out.dtype} {list(out.shape)} on {out.device}"
        )


def as_bytes(tensor: Tensor) -> Tensor:
    """A view with one more axis, whatever the strides."""
    tensor = tensor.detach()
    return tensor.as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.uint8)
