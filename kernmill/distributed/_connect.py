"""Has the ranks of a process group map each other's memory. The group carries the messages."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernmill.distributed import _gpu_memory, _host_memory
from kernmill.errors import ArgumentError, Error
from kernmill.runtime.call import status
from kernmill.templates.comm import MOST_RANKS

_DROPPED: list[ExitStack] = []  # What frees the GPU memory of each link that is gone.


class _Unshared(Exception):
    """Raised on all ranks alike."""


@contextmanager
def group_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as why:
        raise Error(f"collective: the process group failed: {why}") from why


def connect(group: Any, device: torch.device, timeout: float, max_bytes: int) -> Tensor | None:
    """The link that the kernels take. It is None on all ranks, or on none."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        hosts, settings = zip(*_gather(group, (_host(), (device.type, max_bytes))), strict=True)
        if len(set(settings)) > 1:
            raise ArgumentError(f"expected one kind of device and one max_bytes, got {settings}")
        if len(set(hosts)) > 1:
            return None
        try:
            if group.size() > MOST_RANKS:
                raise _Unshared(f"there are more than {MOST_RANKS}")
            if device.type == "cuda":
                return _on_gpus(group, str(device), timeout)
            return _on_cpus(group, timeout)
        except _Unshared as why:
            status.slow_path(f"the ranks of this host cannot share memory: {why}")
            return None


def _host() -> tuple[str | None, ...]:
    """Each container is a host, and so is each of torchrun's nodes."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid"), os.environ.get("GROUP_RANK")
    except OSError:
        return ()


def _gather(group: Any, value: object) -> list[Any]:
    values = [None] * group.size()
    with group_errors():
        dist.all_gather_object(values, value, group)
    return values


def _on_all(group: Any, step: Callable[[], object]) -> list[Any]:
    """Every rank's result of a step, unless it failed on any."""
    try:
        outcome = step(), ""
    except (Error, OSError, AttributeError) as why:  # Only Linux has `memfd_create`.
        outcome = None, f"rank {group.rank()}: {why}"
    results, failures = zip(*_gather(group, outcome), strict=True)
    if any(failures):
        raise _Unshared(next(filter(None, failures)))
    return list(results)


def _on_cpus(group: Any, timeout: float) -> Tensor:
    rank, size, mapped = group.rank(), group.size(), []

    def offer() -> tuple[str, str]:
        label = f"kernmill-{uuid.uuid4().hex}"
        return stack.enter_context(_host_memory.offered(label, size)), label

    with ExitStack() as stack:
        path, label = _on_all(group, lambda: rank == 0 and offer())[0]
        _on_all(group, lambda: mapped.append(_host_memory.HostMemory(path, label, rank, size)))
    return mapped[0].link(rank, range(size), 0, timeout)


def _on_gpus(group: Any, device: str, timeout: float) -> Tensor:
    """First frees what dropped links had. A finalizer cannot: it may run during a capture."""
    rank, regions, undo = group.rank(), list[int](), ExitStack()

    def offer() -> tuple[int, bytes]:
        address, handle = _gpu_memory.allocate(device, _gpu_memory.REGION_BYTES)
        undo.callback(_gpu_memory.free, device, address)
        return address, handle

    def open_all() -> None:
        for peer, (address, handle) in enumerate(offers):
            regions.append(address if peer == rank else _gpu_memory.open_handle(device, handle))
            if peer != rank:
                undo.callback(_gpu_memory.close_handle, device, regions[-1])

    while _DROPPED:
        _DROPPED.pop().close()
    with undo:
        offers = _on_all(group, offer)
        _on_all(group, open_all)
        link = _gpu_memory.link(device, rank, regions, timeout)
        weakref.finalize(link, _DROPPED.append, undo.pop_all())
    return link
