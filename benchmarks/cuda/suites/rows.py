"""Norms, activations, rotary embedding and quantizers. A row's bytes are read and written ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.cuda.timing import Row, Run
from benchmarks.row_ops import WORK, Work, checked


def _row(work: Work, device: str) -> Row:
    inputs = work.make(device)

    def contender(function: Callable[..., Any]) -> Run:
        own, kept = [t.clone() for t in inputs], []

        def run() -> Tensor:
            kept.append(function(*own))  # So no two calls write to the same memory.
            return checked(kept[-1])

        return run

    contenders = {
        "kernmill": partial(contender, work.ours),
        "torch": partial(contender, work.plain),
    }
    return Row(lambda: contender(work.plain)(), contenders, work.nbytes(), 0)


ROWS = {f"rows {name}": partial(_row, work) for name, work in WORK.items()}
