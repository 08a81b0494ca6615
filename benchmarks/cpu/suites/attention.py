"""Engines' cache layouts beside the native one, MLA, hooks, and the ops that only move memory."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from benchmarks import hooks, kv_layouts, kv_writes
from benchmarks.cpu.case import Case
from benchmarks.cpu.rows import Row
from benchmarks.cpu.workloads import Workload
from benchmarks.kv_layouts import NATIVE, Work, attention


class _Shared(Workload):
    def __init__(self, make: Callable[[str], Work]) -> None:
        self.work = make("cpu")
        self.nbytes, self.operations = self.work.bytes, self.work.flops

    def reference(self) -> Tensor:
        return self.work.reference()


def _case(name: str, shared: _Shared) -> Case:
    return Case(shared.work.contenders[name](), shared.nbytes)


def _row(name: str, work: Callable[[str], Work], *peers: str) -> Row[_Shared]:
    cases = {peer: partial(_case, peer) for peer in peers}
    return Row(name.replace(" ", "-"), partial(_Shared, work), partial(_case, "kernmill"), cases)


_TORCH = "torch eager", "torch.compile"
_SDPA = "torch sdpa", "torch sdpa, whole keys as values"
_LAYOUTS = "query start", "x-split", "x-split fp8", "head-major", "token pool", "token pool in runs"
ROWS = [
    *(
        _row(f"layout {layout} 16x1024", partial(attention, layout, 16, 1024, 1), NATIVE)
        for layout in _LAYOUTS
    ),
    *(
        _row(f"layout {layout} 1x4096", partial(attention, layout, 1, 4096, 1), NATIVE)
        for layout in _LAYOUTS[:2]
    ),
    _row("layout token pool extend", partial(attention, "token pool", 1, 1024, 512), NATIVE),
    _row("layout packed prefill", partial(attention, "packed", 1, 1024, 1024), NATIVE),
    *(
        _row(f"hook {name}", partial(hooks.hooked, name, 1024), peer)
        for names, peer in ((hooks.EXAMPLES, hooks.FLEX), (hooks.OPTIONS, hooks.BUILT_IN))
        for name in names
    ),
    _row("mla 16 heads 16x1024", partial(kv_layouts.mla, 16, 16, 1024), *_SDPA),
    _row("mla 128 heads 4x1024", partial(kv_layouts.mla, 128, 4, 1024), *_SDPA),
    *(
        _row(f"cache write {kind}", partial(kv_writes.write, kind, 2048), *_TORCH)
        for kind in kv_writes.LAYOUTS
    ),
    _row("cache merge", partial(kv_writes.merge, 2048), *_TORCH),
]
