"""Processes share the GPU in two phases: all prepare their rows at once, and then each times alone.

The locks are files, so separate runs of the benchmark take turns too.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    with Path(tempfile.gettempdir(), f"kernmill-benchmark-{os.getuid()}.{name}").open("w") as file:
        fcntl.flock(file, mode)
        yield


@contextmanager
def preparing() -> Iterator[None]:
    """It begins once nobody waits to time, since they would have to wait for it too."""
    with ExitStack() as held:
        with _locked("queue", fcntl.LOCK_EX):
            held.enter_context(_locked("gpu", fcntl.LOCK_SH))
        yield


@contextmanager
def timing() -> Iterator[None]:
    with _locked("queue", fcntl.LOCK_SH), _locked("gpu", fcntl.LOCK_EX):
        yield
