"""Sampling, against torch's sort."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from benchmarks.cpu.case import Case
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import Workload
from benchmarks.sampling import SAMPLINGS, Sampling


class _Workload(Workload):
    def __init__(self, make: Callable[[str], Sampling]) -> None:
        self.sampling = make("cpu")
        self.operations, self.nbytes = 0, self.sampling.work.nbytes

    def reference(self) -> Tensor:
        return self.sampling.reference()


def _case(peer: str | None, workload: _Workload) -> Case:
    work = workload.sampling.work
    return Case(work.bound(work.peers[peer] if peer else work.ours), 0, workload.sampling.are_kept)


_PEERS = {"torch sort": partial(_case, "sort")}
ROWS = [
    Row(name, partial(_Workload, make), partial(_case, None), _PEERS, None)
    for name, make in SAMPLINGS.items()
]
