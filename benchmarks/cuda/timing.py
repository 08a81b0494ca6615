"""Times contenders under CUDA graphs, in turn, with their data rotated past the L2."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

ROTATION_BYTES = 200 << 20
TOLERANCE = 0.05  # A wrong layout gives about 1, and an MoE layer with fp8 activations 0.045.
_ROUNDS = 18

Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Row:
    """A piece of work. A contender is a function that makes a call on a fresh copy of its data."""

    reference: Callable[[], Tensor]
    contenders: dict[str, Callable[[], Run]]  # kernmill's is the first.
    bytes: int  # The least that kernmill must read.
    flops: int
    calls: int = 8  # The fewest in a graph.


@dataclass
class Timing:
    name: str
    error: float
    microseconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.microseconds)


def race(row: Row, stream: torch.cuda.Stream) -> tuple[list[Timing], dict[str, str]]:
    """The timings, and the reason for each contender that could not run."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        return _race(row)


def _race(row: Row) -> tuple[list[Timing], dict[str, str]]:
    expected, copies = row.reference().double(), -(-ROTATION_BYTES // row.bytes)
    graphs, skipped = [], {}
    for name, make in row.contenders.items():
        try:
            runs = [make() for _ in range(copies)]
            results = [run() for run in runs]
        except ImportError as why:
            skipped[name] = str(why)
            continue
        error = (results[0].reshape(expected.shape) - expected).norm() / expected.norm()
        calls, graph = runs * -(-row.calls // copies), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for run in calls:
                run()
        graphs.append((Timing(name, float(error)), graph, calls))
    orders = itertools.cycle(itertools.permutations(graphs))  # Each inherits the others' heat.
    for order in itertools.islice(orders, _ROUNDS):
        for timing, graph, calls in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # Keeps the GPU busy while the timed replay is queued.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            timing.microseconds.append(1e3 * start.elapsed_time(end) / len(calls))
    return [timing for timing, _, _ in graphs], skipped
