"""Collectives over a `torch.distributed` process group.

Ranks on one host use kernmill's kernels, on memory that they share. Any others use the group's own
backend.
"""

import typing as _typing
import weakref as _weakref

import torch as _torch

from kernmill.distributed import _communicator
from kernmill.distributed._communicator import Communicator
from kernmill.errors import ArgumentError as _ArgumentError

__all__ = ["Communicator", "all_gather", "all_reduce"]

_COMMUNICATORS = _weakref.WeakKeyDictionary[object, dict[_torch.device, Communicator]]()


def all_reduce(
    x: _torch.Tensor, group: _typing.Any = None, *, out: _torch.Tensor | None = None
) -> _torch.Tensor:
    """Sum every rank's x, in place or into `out`, and return the sum."""
    return _communicator_for(x, group).all_reduce(x, out=out)


def all_gather(
    x: _torch.Tensor, group: _typing.Any = None, *, dim: int = 0, out: _torch.Tensor | None = None
) -> _torch.Tensor:
    """Every rank's x, concatenated along `dim` in rank order."""
    return _communicator_for(x, group).all_gather(x, dim=dim, out=out)


def _communicator_for(x: _torch.Tensor, group: _typing.Any) -> Communicator:
    if not isinstance(x, _torch.Tensor):
        raise _ArgumentError(f"x: expected a torch tensor, got {type(x).__name__}")
    group = _communicator.resolve(group)
    try:
        return _COMMUNICATORS[group][x.device]
    except KeyError:
        pass
    made = _COMMUNICATORS.setdefault(group, {})[x.device] = Communicator(group, device=x.device)
    return made
