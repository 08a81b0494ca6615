"""Checks contenders, and times them under CUDA graphs, with their data rotated past the L2."""

import statistics
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ROTATION_BYTES = 200 << 20

Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Row:
    """A piece of work. A contender is a function that makes a call on a fresh copy of its data."""

    reference: Callable[[], Tensor]
    contenders: Mapping[str, Callable[[], Run]]  # The names of ours start with "kernmill".
    bytes: int  # The least that must pass through device memory.
    flops: int
    calls: int = 8  # The fewest in a graph.
    rotated: int = 0  # The bytes that differ between copies, if not all do.
    judged: Callable[[Tensor], Tensor] = lambda result: result  # What must equal the reference.

    @property
    def copies(self) -> int:
        return -(-ROTATION_BYTES // (self.rotated or self.bytes))


@dataclass
class Entrant:
    """A contender that has been checked and captured."""

    error: float
    graph: torch.cuda.CUDAGraph
    calls: list[Run]  # They keep the graph's inputs alive.
    microseconds: list[float] = field(default_factory=list)

    def time(self) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        self.microseconds.append(1e3 * start.elapsed_time(end) / len(self.calls))

    def result(self) -> dict[str, Any]:
        if not (times := self.microseconds):
            return {"error": self.error}
        spread = [round(min(times), 2), round(max(times), 2)]
        return {"error": self.error, "us": round(statistics.median(times), 2), "range": spread}


def prepare(row: Row) -> tuple[dict[str, Entrant], dict[str, str]]:
    """The entrants, and the reason for each contender that could not run."""
    expected = row.reference().float()
    entrants, failures = {}, {}
    for name, make in row.contenders.items():
        try:
            entrants[name] = _enter(row, make, expected)
        except Exception:
            failures[name] = traceback.format_exc(-3)
            torch.cuda.synchronize()  # Raises if the fault has spoiled the context.
    return entrants, failures


def _enter(row: Row, make: Callable[[], Run], expected: Tensor) -> Entrant:
    runs = [make() for _ in range(row.copies)]
    found = row.judged(runs[0]()).float().reshape(expected.shape)
    error = float((found - expected).norm() / expected.norm())
    for run in runs[1:]:
        run()
    calls, graph = runs * -(-row.calls // len(runs)), torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would collect garbage each time.
    try:
        for run in calls:
            run()
    finally:
        graph.capture_end()
    return Entrant(error, graph, calls)


def run_rounds(entrants: list[Entrant], rounds: int) -> None:
    """The order changes from round to round, since each inherits the heat of the one before."""
    for turn in range(rounds if entrants else 0):
        first = turn // 2 % len(entrants)
        order = entrants[first:] + entrants[:first]
        for entrant in order if turn % 2 else reversed(order):
            entrant.time()
