"""SGLang's collectives among CPU processes."""

import os

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, torch_op
from kernmill.distributed import _kernels
from kernmill.distributed._named import NamedGroup
from kernmill.errors import ArgumentError, UnsupportedError

_SUM = 0
_joined: NamedGroup | None = None


def _group() -> NamedGroup:
    if _joined is None:
        raise ArgumentError("expected a call of initialize first")
    return _joined


def initialize(size: int, rank: int) -> None:
    """Waits for all ranks."""
    global _joined
    if _joined and (_joined.size, _joined.rank) == (size, rank):
        return
    if (local := os.environ.get("LOCAL_SIZE")) != str(size):
        raise UnsupportedError(f"expected LOCAL_SIZE={size}, all ranks on this host, got {local}")
    name = ":".join(os.environ.get(key, "") for key in ("MASTER_ADDR", "MASTER_PORT"))
    group = NamedGroup(name, size, rank)
    group.join()
    _joined = group


def shm_allreduce(data: Out, reduce_op: int) -> None:
    if reduce_op != _SUM:
        raise UnsupportedError(f"reduce_op: expected {_SUM}, a sum, got {reduce_op}")
    _kernels.all_reduce(data, _group().link(), data)


def _gathered(data: Tensor, dim: int) -> Tensor:
    return _kernels.gathering(data, dim, _group().size, None)[2]


@torch_op(fake=_gathered)
def shm_allgather(data: Tensor, dim: int) -> Tensor:
    rows, parts, out = _kernels.gathering(data, dim, _group().size, None)
    ops._all_gather(rows, _group().link(), out=parts)
    return out
