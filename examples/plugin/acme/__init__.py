"""A plug-in: an op of its own, and one microkernel for CPUs and GPUs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kernmill import extend


@extend.op(types={"x": "T[..., width]"}, results={"out": "T[..., width]"}, generated=True)
def center(x: Tensor, *, gain: float = 1.0) -> Tensor:
    """Subtract each row's mean, and multiply by `gain`."""
    wide = x.float()
    return ((wide - wide.mean(-1, keepdim=True)) * gain).to(x.dtype)


@extend.kernel(center)
def rows(x: Any, gain: Any, out: Any) -> Iterator[extend.Launch]:
    width = x.shape[-1]
    yield extend.Launch("center.cc.j2", units=x.rows, constants={"width": width}, work=width)
