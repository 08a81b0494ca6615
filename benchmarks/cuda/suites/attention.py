"""Engines' cache layouts beside the native one, hooks, and the ops that only move memory."""

from collections.abc import Callable
from functools import partial

from benchmarks import hooks, kv_writes
from benchmarks.cuda.timing import Row
from benchmarks.kv_layouts import Work, attention

_WORK: dict[str, Callable[[str], Work]] = {
    **{
        f"layout {layout} {seqs}x{length}": partial(attention, layout, seqs, length, 1)
        for layout in ("query start", "x-split", "x-split fp8", "head-major", "token pool")
        for seqs, length in ((1, 8192), (32, 2048))
    },
    "layout token pool, extend 4x1024 of 2048": partial(attention, "token pool", 4, 2048, 1024),
    "layout packed, prefill 4x2048": partial(attention, "packed", 4, 2048, 2048),
    **{f"cache write {kind}": partial(kv_writes.write, kind, 2048) for kind in kv_writes.LAYOUTS},
    **{
        f"cache write {kind}, 16384 tokens": partial(kv_writes.write, kind, 16384)
        for kind in ("mla", "mla fp8")
    },
    **{
        f"hook {name}": partial(hooks.hooked, name, 4096) for name in hooks.EXAMPLES + hooks.OPTIONS
    },
    "cache merge": partial(kv_writes.merge, 2048),
}


def _row(work: Callable[[str], Work], device: str) -> Row:
    return Row(*work(device))


ROWS = {name: partial(_row, work) for name, work in _WORK.items()}
