"""What makes a fork safe beside other threads, of which the child has none.

A build has torch's globals patched, modules half imported and pipes open, so a fork waits for it.
Our locks guard nothing that is unsound half way, so the child simply gets them free.
"""

# Imported first so that its handler runs after ours: it takes a lock that a build needs.
import logging  # noqa: F401
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

FIRST_PROCESS = os.getpid()
_PATIENCE_SECONDS = 120  # A traced function might be waiting for the thread that forks.
_LOCKS = weakref.WeakSet[Any]()
_TURN = threading.Condition()
_BUILDS: set[object] = set()
_OWN_BUILDS: ContextVar[frozenset[object]] = ContextVar("builds that run this", default=frozenset())


def lock() -> AbstractContextManager[bool]:
    """A reentrant lock that no other thread holds after a fork."""
    _LOCKS.add(made := threading.RLock())
    return made


@contextmanager
def postponed() -> Iterator[None]:
    """Other threads do not fork meanwhile. Also a decorator."""
    token = _OWN_BUILDS.set(_OWN_BUILDS.get() | {build := object()})
    try:
        with _TURN:
            _BUILDS.add(build)
        yield
    finally:
        _OWN_BUILDS.reset(token)
        with _TURN:
            _BUILDS.discard(build)
            _TURN.notify_all()


def _wait_for_builds() -> None:
    _TURN.acquire()
    _TURN.wait_for(lambda: _OWN_BUILDS.get() >= _BUILDS, _PATIENCE_SECONDS)


def _start_afresh() -> None:
    _BUILDS.intersection_update(_OWN_BUILDS.get())
    _TURN.release()
    for inherited in _LOCKS:
        if inherited.acquire(blocking=False):
            inherited.release()
        else:
            inherited._at_fork_reinit()  # As the standard library does with its own.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_builds, after_in_parent=_TURN.release, after_in_child=_start_afresh
    )
