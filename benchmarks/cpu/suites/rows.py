"""Norms, activations, rotary embedding and quantizers, beside torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.case import Case
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import QUANTIZED_TOLERANCE, Workload
from benchmarks.row_ops import WORK, Work, checked


class Rows(Workload):
    tolerance = QUANTIZED_TOLERANCE  # Of codes, which an earlier rounding may move by one.

    def __init__(self, work: Work) -> None:
        torch.compiler.reset()  # Rows share functions, and torch compiles one only so often.
        self.work, self.inputs, self.nbytes = work, work.make("cpu"), work.nbytes()
        self.compiled = torch.compile(
            lambda *args: work.plain(*args), dynamic=False, fullgraph=True
        )

    def case(self, function: Callable[..., Any]) -> Case:
        own = [t.clone() for t in self.inputs]
        return Case(lambda: function(*own), sum(t.nbytes for t in own), checked)

    def reference(self) -> Tensor:
        return checked(self.case(self.work.plain).run()).float()


_PEERS: dict[str, Callable[[Rows], Case]] = {"torch.compile": lambda rows: rows.case(rows.compiled)}
ROWS = [
    Row(f"rows-{name}", partial(Rows, work), lambda rows: rows.case(rows.work.ours), _PEERS)
    for name, work in WORK.items()
]
