"""Tells whoever is kept waiting by the compiler what it is doing."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 1.0  # Steps that follow each other more closely are one wait.
_LOG = logging.getLogger("kernmill")
_IS_INSIDE = ContextVar("whether this is part of a step", default=False)
_running: set[threading.Event] = set()
_began, _ended = 0.0, -math.inf


@contextmanager
def step(doing: str) -> Iterator[None]:
    """Logs what is being done, if the wait that it is part of has grown long, or once it does."""
    global _began, _ended
    if _IS_INSIDE.get():
        yield
        return
    now, done = time.monotonic(), threading.Event()
    if not _running and now - _ended > _PAUSE_SECONDS:
        _began = now

    def tell(delay: float) -> None:
        if delay <= 0 or not done.wait(delay):
            _LOG.warning("kernmill: %s", doing)

    teller = threading.Thread(target=tell, args=[_began + PATIENCE_SECONDS - now])
    teller.start()
    token = _IS_INSIDE.set(True)
    try:
        _running.add(done)
        yield
    finally:
        done.set()
        _IS_INSIDE.reset(token)
        _ended = time.monotonic()
        _running.discard(done)
        teller.join()
