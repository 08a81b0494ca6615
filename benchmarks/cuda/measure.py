"""Measures one case. Any number of processes may prepare at once, but one that times is alone."""

import fcntl
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

import kernmill as km
from benchmarks.cuda import peers, timing
from benchmarks.cuda.cases import Case
from benchmarks.cuda.partition import stream_on

_LOCK = Path(tempfile.gettempdir(), f"kernmill-benchmark-{os.getuid()}.lock")


@dataclass(frozen=True)
class Settings:
    with_peers: bool
    skip: str | None  # A regular expression for the contenders to leave out.
    rounds: int
    limit: int  # The seconds that preparing or timing a row may take.


@contextmanager
def _gpu(lock: int, limit: int) -> Iterator[None]:
    """SIGALRM ends the process, even if it waits for a kernel that never returns."""
    with _LOCK.open("w") as file:
        fcntl.flock(file, lock)
        signal.alarm(limit)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            signal.alarm(0)


@cache
def _stream(sms: int | None) -> torch.cuda.Stream:
    return stream_on(sms) if sms else torch.cuda.Stream()


def measure(settings: Settings, case: Case, sms: int | None) -> dict[str, Any]:
    libraries = peers.describe() if settings.with_peers else {}  # Others may time during imports.
    with _gpu(fcntl.LOCK_SH, settings.limit), torch.cuda.stream(_stream(sms)), torch.no_grad():
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        row = case.build("cuda")
        skipped = [name for name in row.contenders if re.search(settings.skip or "^$", name)]
        chosen = {name: make for name, make in row.contenders.items() if name not in skipped}
        entrants, failures = timing.prepare(replace(row, contenders=chosen))
        km.check_errors()
    if settings.rounds:
        with _gpu(fcntl.LOCK_EX, settings.limit), torch.cuda.stream(_stream(sms)):
            timing.take_turns(list(entrants.values()), settings.rounds)
    results = {name: entrant.result() for name, entrant in entrants.items()}
    results |= {name: {"failed": why} for name, why in failures.items()}
    return {
        "machine": {"gpu": torch.cuda.get_device_name(), **libraries},
        "bytes": row.bytes,
        "flops": row.flops,
        "contenders": results,
        "skipped": skipped,
    }
