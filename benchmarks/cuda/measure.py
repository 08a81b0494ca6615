"""Measures one case."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

import kernmill as km
from benchmarks.cuda import peers, timing, turns
from benchmarks.cuda.cases import Case
from benchmarks.cuda.partition import stream_on


@dataclass(frozen=True)
class Settings:
    with_peers: bool
    skip: str | None  # A regular expression for the contenders to leave out.
    rounds: int
    limit: int  # The seconds that preparing or timing a row may take.


@contextmanager
def _on_gpu(sms: int | None, limit: int) -> Iterator[None]:
    """SIGALRM ends the process, even if it waits for a kernel that never returns."""
    signal.alarm(limit)
    try:
        with torch.cuda.stream(stream_on(sms)), torch.no_grad():
            yield
        torch.cuda.synchronize()
    finally:
        signal.alarm(0)


def measure(settings: Settings, case: Case, sms: int | None) -> dict[str, Any]:
    libraries = peers.describe() if settings.with_peers else {}  # Others may time during imports.
    with turns.preparing(), _on_gpu(sms, settings.limit):
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        row = case.build("cuda")
        skipped = [name for name in row.contenders if re.search(settings.skip or "^$", name)]
        chosen = {name: make for name, make in row.contenders.items() if name not in skipped}
        entrants, failures = timing.prepare(replace(row, contenders=chosen))
        km.check_errors()
    if settings.rounds:
        with turns.timing(), _on_gpu(sms, settings.limit):
            timing.run_rounds(list(entrants.values()), settings.rounds)
    results = {name: entrant.result() for name, entrant in entrants.items()}
    results |= {name: {"failed": why} for name, why in failures.items()}
    return {
        "machine": {"gpu": torch.cuda.get_device_name(), **libraries},
        "bytes": row.bytes,
        "flops": row.flops,
        "contenders": results,
        "skipped": skipped,
    }
