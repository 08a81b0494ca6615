"""How many threads CPU kernels use, and whose threads they are.

Two pools that spin take each other's cores. So beside torch, kernels run on torch's OpenMP team.
Without torch, and after a fork (which OpenMP does not survive), they run on IREE's workers.
"""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from kernmill.errors import ArgumentError
from kernmill.runtime import forks
from kernmill.targets import host

MAX_THREADS = 1024
_requested: int | None = None
_forked = os.getpid() != forks.FIRST_PROCESS


def set_num_threads(count: int | None) -> None:
    """Set the threads of CPU kernels. None, the default, follows torch, or else uses all cores."""
    global _requested
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_THREADS):
        raise ArgumentError(f"count: expected None or 1 to {MAX_THREADS} threads, got {count!r}")
    _requested = count


def get_num_threads() -> int:
    """The threads that the next CPU kernel will use."""
    return pool()[0]


def pool() -> tuple[int, int]:
    """The thread count, and the address of torch's GOMP_parallel, or 0 for IREE's workers."""
    if torch := sys.modules.get("torch"):
        count, quota = _requested or torch.get_num_threads(), host.core_quota()
        # torch heeds the affinity mask, but not a container's quota.
        count = min(count, quota) if quota and not _requested else count
        return count, 0 if _forked else _gomp_parallel()
    return _requested or host.usable_cores(), 0


def openmp_function(name: str) -> Any:
    """Of the runtime that torch calls, or None.

    Linux binds torch to a preloaded runtime, if there is one, ahead of the one that torch links.
    """
    scopes = [None] * (sys.platform == "linux") + [sys.modules["torch"]._C.__file__]
    found = (getattr(ctypes.CDLL(scope), name, None) for scope in scopes)
    return next(filter(None, found), None)


@cache
def _gomp_parallel() -> int:
    return ctypes.cast(openmp_function("GOMP_parallel"), ctypes.c_void_p).value or 0


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
