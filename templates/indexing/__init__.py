"""Copies, gathers and scatters."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import View, Wide
from kernmill.templates.symbolic import ceil_div

BAD_INDEX = bad_index("indexing", "index", "a position on its axis")
_COPY_SEGMENT = 4096
_STAGED_BYTES = 64 << 10  # The longest row that a gather first copies to shared memory.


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


def _select_rows(call: Call, target: Target) -> Iterator[Launch]:
    width = call["x"].shape[1]
    yield Launch(
        "indexing/select_rows.cc.j2",
        units=call["out"].rows,
        args={name: call[name] for name in ("x", "order", "out")},
        writes=("out",),
        constants={"width": width},
        faults={"BAD_ROW": bad_index(call.op, "order", "-1 or a row of x")},
        work=max(width, 16),
        team=team_for(2 * width),
    )


def _select_columns(call: Call, target: Target) -> Iterator[Launch]:
    columns, chosen = call["x"].shape[-1], call["out"].shape[-1]
    size = columns * DTYPES[call["x"].dtype].size
    staged = target.device != "cpu" and size <= _STAGED_BYTES
    yield Launch(
        "indexing/select_columns.cc.j2",
        units=call["x"].rows,
        args={**call.args, "rows": call["x"].rows},
        writes=("out",),
        constants={"columns": columns, "chosen": chosen},
        faults={"BAD_COLUMN": bad_index(call.op, "order", "-1 or a column of x")},
        work=chosen,
        team=team_for(ceil_div(chosen, 2)),
        scratch=size if staged else 0,
    )


KERNELS = (
    Kernel("copy", "rows", "tuned", _copy),
    Kernel("_select_rows", "rows", "tuned", _select_rows),
    Kernel("_select_columns", "rows", "tuned", _select_columns),
)
