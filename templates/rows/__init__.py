"""Kernels that stream through rows. Each is one template for CPUs and GPUs alike."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import View
from kernmill.templates.symbolic import ceil_div

_COPY_PIECE = 4096


def _rms_norm(call: Call, target: Target) -> Iterator[Launch]:
    width = call["x"].shape[-1]
    yield Launch(
        "rows/rms_norm.cc.j2",
        units=call["x"].rows,
        args=call.args,
        writes=("out",),
        constants={"width": width},
        work=width,
        team=team_for(width),
    )


def gated_activation(x: View, out: View, activation: str, experts: View | None = None) -> Launch:
    """With `experts`, a row whose entry there is negative is not read, and comes out zero."""
    width = out.shape[-1]
    return Launch(
        "rows/gated_activation.cc.j2",
        units=x.rows,
        args={"x": x, "out": out, "experts": experts},
        writes=("out",),
        constants={"width": width, "activation": activation},
        work=2 * width,
        team=team_for(width),
    )


def _silu_and_mul(call: Call, target: Target) -> Iterator[Launch]:
    yield gated_activation(call["x"], call["out"], "silu")


def _rotary_embedding(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, heads, _), kv_heads = call["q"].shape, call["k"].shape[1]
    pairs = call["cos_sin_cache"].shape[1] // 2
    expected = "-1 or a row of cos_sin_cache"
    yield Launch(
        "rows/rotary_embedding.cc.j2",
        units=tokens,
        args={name: call[name] for name in ("positions", "q", "k", "cos_sin_cache")},
        writes=("q", "k"),
        constants={"heads": heads, "kv_heads": kv_heads, "pairs": pairs, "neox": call["neox"]},
        faults={"BAD_POSITION": bad_index(call.op, "positions", expected)},
        work=2 * (heads + kv_heads) * pairs,
        team=team_for((heads + kv_heads) * pairs),
    )


def _copy(call: Call, target: Target) -> Iterator[Launch]:
    """Strided copies, and gathers and scatters along `indices` axes."""
    args = {name: value for name, value in call.args.items() if name not in ("indices", "scatter")}
    views = {name: value for name, value in args.items() if isinstance(value, View)}
    rank = len(call["destination"].shape)
    lookups = [view for name, view in views.items() if name.startswith("index")]
    if rank == 0 or any(view.strides[-1] != 0 for view in lookups):
        views = {name: view.insert_axes(rank, [1]) for name, view in views.items()}
    source, destination = views["source"], views["destination"]
    width = destination.shape[-1]
    piece = min(width, _COPY_PIECE) if isinstance(width, int) else _COPY_PIECE
    yield Launch(
        "rows/copy.cc.j2",
        units=destination.rows * ceil_div(width, _COPY_PIECE),
        args=args | views,
        writes=("destination",),
        constants={
            "piece": _COPY_PIECE,
            "element": f"u{8 * DTYPES[source.dtype].size}",
            "last": len(source.shape) - 1,
            "contiguous": source.strides[-1] == destination.strides[-1] == 1,
            "indices": len(lookups),
            "scatter": bool(call["scatter"]),
        },
        faults={"BAD_INDEX": bad_index("indexing", "index", "-1 or a position on its axis")},
        work=max(piece, 16),
        team=team_for(max(2 * piece, 1)),
    )


KERNELS = (
    Kernel("rms_norm", "rows", "tuned", _rms_norm),
    Kernel("silu_and_mul", "rows", "tuned", _silu_and_mul),
    Kernel("rotary_embedding", "rows", "tuned", _rotary_embedding),
    Kernel("copy", "rows", "tuned", _copy),
)
