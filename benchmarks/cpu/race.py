"""Check and time the contenders of one row."""

import gc
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.cpu.case import Case, Unavailable
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import Workload
from kernmill._tune.ceilings import BANDWIDTH, Ceilings, measure, rotation_bytes

OURS = "kernmill"
_BURST_SECONDS = 0.05  # Of one contender's turn.
_PAUSE_SECONDS = 0.03  # For the previous library's threads to stop spinning.
_FAR_BEHIND = 4  # A contender this many times slower than the best peer sits out later rounds.
_COMPUTE_BOUND = 100  # A call this many times longer than reading its data needs no rotation.

Runs = Iterator[Callable[[], Any]]


@dataclass
class Entry:
    """How one contender did."""

    name: str
    status: Literal["ok", "wrong", "skipped", "failed"] = "ok"
    reason: str = ""
    error: float = math.nan
    copies: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def best(self) -> float:
        return min(self.seconds, default=math.inf)


@dataclass(frozen=True)
class Outcome:
    name: str
    operations: int
    nbytes: int
    arithmetic: str | None
    ours: Entry
    peers: list[Entry]
    ceilings: Ceilings  # The best seen between this row's turns.

    @property
    def best_peer(self) -> Entry | None:
        valid = [peer for peer in self.peers if peer.status == "ok"]
        return min(valid, key=lambda peer: peer.best, default=None)


def _time(run: Callable[[], Any], calls: int = 1) -> float:
    repeats = range(calls)
    start = time.perf_counter()
    for _ in repeats:
        run()
    return (time.perf_counter() - start) / calls


def _error(case: Case, expected: Tensor) -> float:
    actual = case.result(case.run()).float().flatten()
    return float((actual - expected.flatten()).norm() / expected.norm())


def _prepare(
    entry: Entry, build: Callable[[Any], Case], work: Workload, expected: Tensor, bandwidth: float
) -> list[Case]:
    """Enough copies of a contender that its data cannot stay in cache, each run once."""
    first = build(work)
    entry.error = _error(first, expected)
    if not entry.error <= work.tolerance:
        entry.status = "wrong"
    limit = _COMPUTE_BOUND * first.nbytes / bandwidth
    # A small weight's call is mostly overhead, and misses cost it more than bandwidth suggests.
    rotate = first.nbytes and _time(first.run) < max(limit, _BURST_SECONDS)
    entry.copies = math.ceil(rotation_bytes() / first.nbytes) if rotate else 1
    others = [build(work) for _ in range(entry.copies - 1)]
    for case in others:
        case.run()  # First calls allocate scratch memory.
    return [first, *others]


def _rotate(cases: list[Case], work: Workload) -> Runs:
    while True:
        yield from (case.run for case in cases)
        work.advance()


def _burst(entry: Entry, runs: Runs, work: Workload) -> None:
    time.sleep(_PAUSE_SECONDS)
    deadline = time.perf_counter() + _BURST_SECONDS
    while True:
        work.between_calls()
        entry.seconds.append(_time(next(runs), work.calls_per_sample))
        if time.perf_counter() > deadline:
            return


def race(row: Row[Any], peers: re.Pattern[str], rounds: int) -> Outcome:
    """Contenders and ceilings take short turns, so that all see the same background noise."""
    threads = torch.get_num_threads()
    bandwidth = measure(BANDWIDTH, threads)
    torch.manual_seed(0)
    work = row.workload()
    expected = work.reference()
    entries, ready = [], []
    for name, build in {OURS: row.ours, **row.peers}.items():
        if not (name.startswith(OURS) or peers.search(name)):
            continue
        entries.append(entry := Entry(name))
        try:
            ready.append((entry, _rotate(_prepare(entry, build, work, expected, bandwidth), work)))
        except Unavailable as why:
            entry.status, entry.reason = "skipped", str(why)
        except Exception as why:  # One broken contender must not hide the others.
            entry.status, entry.reason = "failed", f"{type(why).__name__}: {why}"

    ceilings = dict.fromkeys((BANDWIDTH, row.arithmetic), 0.0) if row.arithmetic else {}
    ours, *others = entries
    outcome = Outcome(
        row.name, work.operations, work.nbytes, row.arithmetic, ours, others, ceilings
    )
    gc.collect()
    for done in range(rounds):
        leader = outcome.best_peer
        cutoff = _FAR_BEHIND * leader.best if leader and done >= 2 else math.inf
        for entry, runs in ready:
            if entry is outcome.ours or entry.best <= cutoff:
                _burst(entry, runs, work)
        time.sleep(_PAUSE_SECONDS)
        for name, rate in ceilings.items():
            ceilings[name] = max(rate, measure(name, threads))
    return outcome
