"""Sampling, against FlashInfer and torch's sort."""

from collections.abc import Callable
from functools import partial

from benchmarks.cuda import peers
from benchmarks.cuda.timing import ROTATION_BYTES, Row
from benchmarks.sampling import SAMPLINGS, Sampling


def _row(make: Callable[[str], Sampling], device: str) -> Row:
    work = (sampling := make(device)).work
    functions = {"kernmill": work.ours, "torch sort": work.peers["sort"]}
    if flashinfer := peers.module("FlashInfer"):
        functions["FlashInfer"] = partial(flashinfer.sample, **sampling.filters)
    contenders = {name: partial(work.bound, function) for name, function in functions.items()}
    in_cache = ROTATION_BYTES  # The head has just written the logits, so they are not rotated.
    return Row(sampling.reference, contenders, work.nbytes, 0, 8, in_cache, sampling.are_kept)


ROWS = {name: partial(_row, make) for name, make in SAMPLINGS.items()}
