"""The scan, the convolution, the indexer and the sum of experts. The delta rule is in the race."""

from collections.abc import Callable
from functools import partial

from benchmarks import indexer, recurrent
from benchmarks.cuda.timing import Row
from benchmarks.recurrent import Work


def _row(make: Callable[[str], Work], device: str) -> Row:
    work = make(device)
    peers = {f"torch {n}": peer for n, peer in work.peers.items() if n != "transformers"}
    functions = {"kernmill": work.ours} | peers  # The scan's loop in Python is only its reference.
    contenders = {name: partial(work.bound, function) for name, function in functions.items()}
    return Row(work.reference, contenders, work.nbytes, work.operations)


_WORKS = recurrent.WORKS | indexer.WORKS
ROWS = {name: partial(_row, make) for name, make in _WORKS.items() if "delta" not in name}
