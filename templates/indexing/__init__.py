"""Copies, gathers and scatters."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import View, Wide
from kernmill.templates.symbolic import ceil_div

BAD_INDEX = bad_index("indexing", "index", "a position on its axis")
_COPY_SEGMENT = 4096


def _copy(call: Call, target: Target) -> Iterator[Launch]:
    """Strided copies, and gathers and scatters along `indices` axes."""
    options = ("indices", "scatter", "wraps")
    args = {name: value for name, value in call.args.items() if name not in options}
    views = {name: value for name, value in args.items() if isinstance(value, View)}
    rank = len(call["destination"].shape)
    lookups = [view for name, view in views.items() if name.startswith("index")]
    if rank == 0 or any(view.strides[-1] != 0 for view in lookups):
        views = {name: view.insert_axes(rank, [1]) for name, view in views.items()}
    args |= {name: Wide(args[name]) for name in args if name.startswith(("limit", "step"))}
    source, destination = views["source"], views["destination"]
    width = destination.shape[-1]
    segment = min(width, _COPY_SEGMENT) if isinstance(width, int) else _COPY_SEGMENT
    yield Launch(
        "indexing/copy.cc.j2",
        units=destination.rows * ceil_div(width, _COPY_SEGMENT),
        args=args | views,
        writes=("destination",),
        constants={
            "segment": _COPY_SEGMENT,
            "element": f"u{8 * DTYPES[source.dtype].size}",
            "last": len(source.shape) - 1,
            "contiguous": source.strides[-1] == destination.strides[-1] == 1,
            "indices": len(lookups),
            "scatter": bool(call["scatter"]),
            "wraps": bool(call["wraps"]),
        },
        faults={"BAD_INDEX": BAD_INDEX},
        work=max(segment, 16),
        team=team_for(max(2 * segment, 1)),
    )


KERNELS = (Kernel("copy", "rows", "tuned", _copy),)
