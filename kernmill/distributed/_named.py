"""Ranks that have no process group, and find their memory by a name, as vLLM's and SGLang's do.

The name is a link in /dev/shm to the first rank's file. It lasts until all ranks have joined.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from kernmill.distributed import _link
from kernmill.distributed._host_memory import HostMemory, offered
from kernmill.errors import ArgumentError, Error
from kernmill.templates.comm import MOST_RANKS

_T = TypeVar("_T")


class NamedGroup:
    """It has a region for each rank, and then two for each sender and receiver."""

    def __init__(self, name: str, size: int, rank: int) -> None:
        if not 0 <= rank < size <= MOST_RANKS:
            raise ArgumentError(f"expected one of up to {MOST_RANKS} ranks, got {rank} of {size}")
        self.name, self.size, self.rank = name, size, rank
        digest = hashlib.sha256(f"{os.getuid()} {size} {name}".encode()).hexdigest()
        self._path, self._offer = Path(f"/dev/shm/kernmill-{digest[:32]}"), ExitStack()
        self._memory: HostMemory | None = None
        self._links: dict[tuple[int, int] | None, Tensor] = {}
        if rank == 0:
            file = self._offer.enter_context(offered(self._path.name, size + 2 * size**2))
            self._offer.enter_context(_published(self._path, file))

    def join(self) -> None:
        with self._offer:
            memory = self._memory or self._await(self._open)
            self._await(memory.is_complete)
        self._memory = memory

    def link(self, pair: tuple[int, int] | None = None) -> Tensor:
        """For all ranks, or for a sender and a receiver."""
        if (link := self._links.get(pair)) is None:
            if self._memory is None:
                raise ArgumentError(f"expected a group that has been joined, got {self.name}")
            ranks = list(dict.fromkeys(pair or range(self.size)))
            if not all(0 <= rank < self.size for rank in ranks):
                raise ArgumentError(f"expected ranks below {self.size}, got {pair}")
            first = self.size + 2 * (pair[0] * self.size + pair[1]) if pair else 0
            link = self._links[pair] = self._memory.link(self.rank, ranks, first, _link.TIMEOUT)
        return link

    def _open(self) -> HostMemory | None:
        with suppress(OSError):
            if self._path.lstat().st_uid == os.getuid():
                return HostMemory(os.readlink(self._path), self._path.name, self.rank, self.size)
        return None

    def _await(self, find: Callable[[], _T | None]) -> _T:
        deadline = time.monotonic() + _link.TIMEOUT
        while not (found := find()):
            if time.monotonic() > deadline:
                raise Error(f"a rank of {self.name} did not arrive within the timeout")
            time.sleep(0.005)
        return found


@contextmanager
def _published(path: Path, target: str) -> Iterator[None]:
    """Python's resource tracker, a process of its own, removes the link if this one crashes."""
    try:
        if not path.exists():
            path.unlink(missing_ok=True)  # It dangles: a tracker died with its process.
        path.symlink_to(target)
    except OSError as why:
        raise Error(f"cannot name the ranks' memory: {why}") from None
    resource_tracker.register(f"/{path.name}", "shared_memory")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        resource_tracker.unregister(f"/{path.name}", "shared_memory")
