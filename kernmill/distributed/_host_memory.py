"""Memory that the ranks of a host share.

It is a file without a name, which ranks open through its maker's entry in /proc. Only the same
user may do that, and the memory goes with the last process that has mapped it.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torch import Tensor

from kernmill.distributed import _link
from kernmill.templates.comm import GEOMETRY

_REGION, _ROSTER = GEOMETRY["cpu"].region_bytes, mmap.PAGESIZE


@contextmanager
def offered(label: str, regions: int) -> Iterator[str]:
    """New memory, as a path that is valid inside."""
    file = os.memfd_create(label)
    try:
        os.fchmod(file, 0o600)
        os.ftruncate(file, _ROSTER + regions * _REGION)
        yield f"/proc/{os.getpid()}/fd/{file}"
    finally:
        os.close(file)


class HostMemory:
    """A roster of the ranks' process ids, and then their regions."""

    def __init__(self, path: str, label: str, rank: int, size: int) -> None:
        if os.readlink(path) != f"/memfd:{label} (deleted)":
            raise FileNotFoundError(f"{path} is not the memory {label}")
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._roster = (ctypes.c_int64 * size).from_buffer(self._memory)
        if self._roster[rank]:
            raise FileExistsError(f"{label} has a rank {rank} already")
        self._roster[rank] = os.getpid()

    def is_complete(self) -> bool:
        return all(self._roster)

    def link(self, own: int, ranks: Sequence[int], first_region: int, timeout: float) -> Tensor:
        """For some ranks, which take the regions from `first_region` on. It keeps the memory."""
        start = ctypes.addressof(self._roster) + _ROSTER + first_region * _REGION
        watches = [_watch(self._roster[rank]) for rank in ranks]
        peers = [(start + place * _REGION, watch) for place, watch in enumerate(watches)]
        link = _link.make(ranks.index(own), peers, timeout, "cpu")
        weakref.finalize(link.untyped_storage(), self._release, watches).atexit = False
        return link

    def _release(self, watches: Sequence[int]) -> None:
        for watch in watches:
            if watch != _link.UNWATCHED:
                os.close(watch)


def _watch(process: int) -> int:
    """Without a pidfd, a rank's death is found by the timeout."""
    with suppress(AttributeError, OSError):
        return os.pidfd_open(process)
    return _link.UNWATCHED
