"""The recurrent ops, the indexer and the sum of experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import indexer, recurrent
from benchmarks.cpu.case import Case
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import Workload
from benchmarks.recurrent import Work

_PEERS = {"conv1d-2048": ("sum", "conv1d"), "moe_sum-2048": ("sum",)}
_PEERS |= dict.fromkeys(indexer.WORKS, ("matmul",))
_WORKS = recurrent.WORKS | indexer.WORKS


class _Workload(Workload):
    def __init__(self, make: Callable[[str], Work]) -> None:
        self.work = make("cpu")
        self.operations, self.nbytes = self.work.operations, self.work.nbytes

    def reference(self) -> Tensor:
        return self.work.reference()


def _case(peer: str | None, compiled: bool, workload: _Workload) -> Case:
    work = workload.work
    function = work.peers[peer] if peer else work.ours
    function = torch.compile(function, dynamic=False) if compiled else function
    return Case(work.bound(function), work.nbytes)


def _row(name: str) -> Row[_Workload]:
    """The memory-bound ops race torch.compile too."""
    peers = {
        f"{prefix} {peer}": partial(_case, peer, prefix == "torch.compile")
        for peer in _PEERS.get(name, ())
        for prefix in ("torch", "torch.compile")
    } or {"transformers": partial(_case, "transformers", False)}
    return Row(name, partial(_Workload, _WORKS[name]), partial(_case, None, False), peers)


ROWS = [_row(name) for name in _WORKS]
