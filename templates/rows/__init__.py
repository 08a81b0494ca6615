"""Kernels that stream through rows. Each is one template for CPUs and GPUs alike."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, team_for
from kernmill.templates.operands import Real, View, Wide
from kernmill.templates.rows import pipeline, quantizers
from kernmill.templates.rows.pipeline import Stages
from kernmill.templates.symbolic import ceil_div, round_up

BAD_INDEX = bad_index("indexing", "index", "a position on its axis")
_COPY_PIECE = 4096
_ALPHA, _LIMIT = Real.of(1.702), Real.of(7)


def _tensors(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.args.items() if isinstance(value, View | Real)}


def _norm(kind: str, call: Call, target: Target) -> Iterator[Launch]:
    offset, stepwise = bool(call["unit_offset"]), bool(call["stepwise"])
    stages = Stages(norm=kind, unit_offset=offset, stepwise=stepwise, round_sum=stepwise)
    yield pipeline.launch(stages, _tensors(call), target)


def _activation(call: Call, target: Target) -> Iterator[Launch]:
    yield pipeline.launch(Stages(call["activation"]), _tensors(call))


def gated_activation(
    x: View,
    out: View,
    activation: str,
    experts: View | None = None,
    *,
    gate: str = "first",
    alpha: Real = _ALPHA,
    limit: Real = _LIMIT,
) -> Launch:
    """With `experts`, a row whose entry there is negative is not read, and comes out zero."""
    args = {"x": x, "out": out, "experts": experts, "alpha": alpha, "limit": limit}
    return pipeline.launch(Stages(activation, gate), args)


def _gated_activation(call: Call, target: Target) -> Iterator[Launch]:
    stages = Stages(call["activation"], call["gate"], stepwise=call["stepwise"])
    yield pipeline.launch(stages, _tensors(call))


def _silu_and_mul(call: Call, target: Target) -> Iterator[Launch]:
    yield pipeline.launch(Stages("silu", "first"), _tensors(call))


def _rotary_embedding(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, heads, head_size), pairs = call["q"].shape, call["cos_sin_cache"].shape[1] // 2
    kv_heads = call["k"].shape[1] if call["k"] else 0
    crew = min(32, pipeline.power_of_two_from(ceil_div(pairs, 8)))
    threads = (heads + kv_heads) * crew
    team = round_up(ceil_div(threads, ceil_div(threads, 512)), 32)
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "pairs": pairs}
    options = {name: call[name] for name in ("neox", "stepwise")}
    resident = pipeline.resident_blocks(call["q"], team, 40)
    yield Launch(
        "rows/rotary_embedding.cc.j2",
        units=tokens,
        args=_tensors(call),
        writes=("q", "k"),
        constants=sizes | options | {"crew": crew, "resident": resident},
        faults={"BAD_POSITION": bad_index(call.op, "positions", "-1 or a row of cos_sin_cache")},
        work=2 * (heads + kv_heads) * pairs,
        team=team,
        brief=True,
    )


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
            "wraps": bool(call["wraps"]),
        },
        faults={"BAD_INDEX": BAD_INDEX},
        work=max(piece, 16),
        team=team_for(max(2 * piece, 1)),
    )


KERNELS = (
    Kernel("rms_norm", "rows", "tuned", partial(_norm, "rms")),
    Kernel("layer_norm", "rows", "tuned", partial(_norm, "layer")),
    Kernel("activation", "rows", "tuned", _activation),
    Kernel("gated_activation", "rows", "tuned", _gated_activation),
    Kernel("silu_and_mul", "rows", "tuned", _silu_and_mul),
    Kernel("rotary_embedding", "rows", "tuned", _rotary_embedding),
    Kernel("copy", "rows", "tuned", _copy),
    *quantizers.KERNELS,
)
