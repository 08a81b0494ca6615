"""A process group's collectives on one device: our kernels where they serve, and else its own."""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernmill import ops
from kernmill.compiler.frontend.opaque import is_tracing
from kernmill.distributed import _connect, _kernels, _link
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.call import gradients
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import DTYPES, FLOATS, short_name

_MAX_BYTES = {"cpu": 1 << 30, "cuda": 8 << 20, "meta": 1 << 30}
_LONGEST_TIMEOUT = 1e8


def resolve(group: Any) -> Any:
    if not dist.is_available() or (group is None and not dist.is_initialized()):
        raise ArgumentError("group: call torch.distributed.init_process_group first")
    if not isinstance(group := dist.group.WORLD if group is None else group, dist.ProcessGroup):
        raise ArgumentError(f"group: expected a process group that has this rank, got {group!r}")
    return group


def _copy(source: Tensor, out: Tensor) -> Tensor:
    try:
        return out.detach().copy_(source.detach())
    except RuntimeError as why:  # Such as for memory that overlaps.
        raise ArgumentError(f"all_reduce: out: cannot be written: {why}") from why


class Communicator:
    """All ranks of `group` make one together, and then make the same calls in the same order.

    A rank waits at most `timeout` seconds for another. Tensors of more than `max_bytes` go through
    the group's own backend, as all do if the ranks are not on one host.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: str | torch.device = "cpu",
        timeout: float = _link.TIMEOUT,
        max_bytes: int | None = None,
    ) -> None:
        group, self._device = resolve(group), torch.device(devices.canonical(device))
        if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT:
            raise ArgumentError(f"timeout: expected a positive number of seconds, got {timeout!r}")
        if max_bytes is not None and (type(max_bytes) is not int or max_bytes < 0):
            raise ArgumentError(f"max_bytes: expected None or a count of bytes, got {max_bytes!r}")
        if devices.is_capturing(str(self._device)) or is_tracing():
            raise UnsupportedError(
                "ranks cannot connect during a trace or a graph's capture: make the Communicator,"
                " or the group's first call on this device, beforehand"
            )
        self._weak_group = weakref.ref(group)  # So that destroying it frees it.
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        self._max_bytes = _MAX_BYTES[self._device.type] if max_bytes is None else max_bytes
        self._link = (
            _link.make(self._rank, [(0, 0)] * self._size, timeout, "meta")
            if self._device.type == "meta"
            else _connect.connect(group, self._device, timeout, self._max_bytes)
        )

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def shares_memory(self) -> bool:
        """Whether kernmill's kernels serve this group."""
        return self._link is not None

    @property
    def _group(self) -> Any:
        if (group := self._weak_group()) is None:
            raise ArgumentError("group: expected a process group, got one that was destroyed")
        return group

    def all_reduce(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """Sum every rank's x, in place or into `out`, and return the sum."""
        link = self._link_for("all_reduce", x)
        if out is None:
            out = x
        else:
            _kernels.check_out("all_reduce", out, x, list(x.shape))
        if link is not None:
            _kernels.all_reduce(x, link, out)
            return out
        self._check("all_reduce", x, FLOATS)
        total = (out.detach() if out is x else _copy(x, out)).contiguous()
        self._run(self._group.allreduce, dist.AllreduceOptions(), [total])
        if not out.is_contiguous():
            _copy(total, out)
        gradients.refuse_backward("all_reduce", [x, out], [out], [])
        return out

    def all_gather(self, x: Tensor, *, dim: int = 0, out: Tensor | None = None) -> Tensor:
        """Every rank's x, concatenated along `dim` in rank order."""
        link = self._link_for("all_gather", x)
        rows, parts, out = _kernels.gathering(x, dim, self._size, out)
        if link is not None:
            ops._all_gather(rows, link, out=parts)
        else:
            self._check("all_gather", x, tuple(DTYPES))
            self._group_gather(rows, parts)
            gradients.refuse_backward("all_gather", [x, out], [out], [])
        return out

    def _link_for(self, name: str, x: Tensor) -> Tensor | None:
        """None if the group's backend is to serve the call."""
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{name}: x: expected a torch tensor, got {type(x).__name__}")
        if is_tracing():
            if self._link is None:
                raise UnsupportedError(f"{name} compiles only for ranks that share memory")
            return self._link
        if x.device != self._device:
            raise ArgumentError(f"{name}: x: expected device {self._device}, got {x.device}")
        return self._link if x.nbytes <= self._max_bytes or x.is_meta else None

    def _check(self, name: str, x: Tensor, dtypes: tuple[str, ...]) -> None:
        """Gloo ends the process if the sizes differ. Comparing for NCCL would stall the stream."""
        if (dtype := short_name(x.dtype)) not in dtypes:
            raise ArgumentError(f"{name}: x: expected dtype {' or '.join(dtypes)}, got {dtype}")
        if f"{self._device.type}:gloo" not in dist.get_backend_config(self._group):
            return
        facts = [name == "all_gather", list(DTYPES).index(dtype), x.numel()]
        own = torch.tensor([facts], device=self._device)
        everyone = own.new_zeros(1, self._size, len(facts))
        if self._link is None:
            self._group_gather(own, everyone)
        else:  # A rank with a smaller tensor is in one of our kernels.
            ops._all_gather(own, self._link, out=everyone)
        if everyone.tolist() != [[facts] * self._size]:
            raise ArgumentError(f"{name}: the ranks differ in the operation, the dtype or the size")

    def _group_gather(self, rows: Tensor, parts: Tensor) -> None:
        """As bytes, since Gloo lacks some dtypes."""
        if rows.numel():
            own, places = _kernels.as_bytes(rows.contiguous()), _kernels.as_bytes(parts).unbind(1)
            options = torch._C._distributed_c10d.AllgatherOptions()
            self._run(self._group.allgather, options, [list(places)], [own])

    def _run(self, collective: Any, options: Any, *tensors: object) -> None:
        options.timeout = timedelta(seconds=self._timeout)
        with _connect.group_errors():
            collective(*tensors, options).wait()
