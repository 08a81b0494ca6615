"""Fuses two of kernmill's own ops."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import sympy

from kernmill.compiler.backend import scalar_body
from kernmill.compiler.frontend.indexing import copy
from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes.place import covers
from kernmill.templates.gemm.config import Hook, Operand
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View
from kernmill.templates.symbolic import plain

Refusal = Callable[..., str | None]  # Takes a fused call, and then those that it would replace.
# Gives the fused call and any that must follow it, or the reason why there is none.
_Join = Callable[[Call, Call, Counter[Storage]], list[Call] | str]

_ACTIVATION = "activation", "gate", "stepwise", "alpha", "limit", "threshold"
_SCALED = (
    "const F scale = F(row.code_scale);",
    "const F scaled = result * (scale >= 0x1p-126f ? 1.0f / scale : F(0.0f));",
)
_CODES = {
    "fp8": "acc = min(F(FP8_MAX), max(F(-FP8_MAX), scaled));",
    "i8": "acc = aten_round(min(F(127.0f), max(scaled, F(-128.0f))));",
}


def joined(
    graph: Graph, joins: Mapping[tuple[str, str], _Join], refusal: Refusal
) -> list[Call | Region]:
    steps, uses = list[Call | Region](), graph.uses()
    for step in graph.steps:
        match *steps[-1:], step:
            case Call() as first, Call() as second if (first.op, second.op) in joins and _feeds(
                first, second
            ):
                steps[-1:] = _attempt(joins[first.op, second.op], first, second, uses, refusal)
            case _:
                steps.append(step)
    return steps


def _feeds(first: Call, second: Call) -> bool:
    read = (second["x"] or second["k"]).storage
    return any(first[name].storage is read for name in first.writes)


def _attempt(
    join: _Join, first: Call, second: Call, uses: Counter[Storage], refusal: Refusal
) -> list[Call]:
    """The call that is no GEMM gets the reason."""
    main, other = (second, first) if second.op.endswith("linear") else (first, second)
    found = join(first, second, uses)
    reason = found if isinstance(found, str) else refusal(found[0], main, other)
    if isinstance(found, list) and not reason:
        return found
    noted = replace(
        other, args={**other.args, "apart": (f"{main.op.removeprefix('fused_')}'s kernel", reason)}
    )
    return [noted, main] if other is first else [main, noted]


def _obstacle(first: Call, second: Call, uses: Counter[Storage]) -> str | None:
    """To dropping the tensor between two calls."""
    between = first["out"]
    if between.storage.name or uses[between.storage] > 2:
        return f"would not store the result of {first.op}, which is needed again"
    if not (covers(between) and covers(second["x"]) and second["x"].shape[-1] == between.shape[-1]):
        return f"sees whole rows, and the result of {first.op} is sliced or reshaped"
    if any(view.storage is second["out"].storage for view in first.views()):
        return f"would write where {first.op} still reads"
    return None


def _gating(linear: Call, call: Call, uses: Counter[Storage]) -> list[Call] | str:
    options = {"activation": "silu", "gate": "first"}
    options |= {name: call[name] for name in _ACTIVATION if call[name] is not None}
    args = {**linear.args, **options, "out": call["out"], "after": (call.op,)}
    return _obstacle(linear, call, uses) or [Call("fused_linear", args, linear.writes)]


def _quantizing(linear: Call, call: Call, uses: Counter[Storage]) -> list[Call] | str:
    scale, out, scales = call["scale"], call["out"], call["scales_out"]
    if not scale or call["activation"] or call["norm_weight"]:
        return "has a few columns at a time, and so takes only a given scale, with no other stage"
    rounded = scalar_body.result_as(linear["out"].dtype)
    operand = Operand("code_scale", "row", scale.broadcast_to((out.rows, 1)))
    hook = Hook((rounded, *_SCALED, _CODES[out.dtype]), (operand,), generated=True)
    args = {**linear.args, **hook.args, "hook": hook, "out": out, "after": (call.op,)}
    calls = [Call("fused_linear", args, linear.writes)]
    if scales.storage.name or uses[scales.storage] > 1:
        calls.append(copy(scale, scales))
    return _obstacle(linear, call, uses) or calls


def _normalizing(norm: Call, linear: Call, uses: Counter[Storage]) -> list[Call] | str:
    if option := next(
        (n for n in ("residual", "gate", "unit_offset", "stepwise") if norm[n]), None
    ):
        return f"takes no norm with {option}"
    args = {"x": norm["x"], "norm_weight": norm["weight"], "eps": norm["eps"], "before": (norm.op,)}
    return _obstacle(norm, linear, uses) or [
        Call("fused_linear", {**linear.args, **args}, linear.writes)
    ]


def _caching(rotary: Call, write: Call, uses: Counter[Storage]) -> list[Call] | str:
    rotated = [view for view in (rotary["q"], rotary["k"]) if view]
    if write["k"] != rotary["k"]:
        return "writes only the keys that it has rotated"
    apart = {write[name].storage for name in ("k_cache", "v_cache")}
    is_mixed = any(view.storage in apart for view in rotary.views())
    if is_mixed or not all(_has_own_rows(write["v"], view) for view in rotated):
        return "takes a token at a time, and these share memory with other tokens"
    args = {**rotary.args, **write.args, "after": (write.op,)}
    return [Call("fused_rotary_embedding", args, rotary.writes + write.writes)]


def _has_own_rows(a: View, b: View) -> bool:
    """Whether a token's part of one is no part of another token's in the other."""
    if a.storage is not b.storage:
        return True
    pitch, gap = a.strides[0], plain(sympy.expand(a.offset - b.offset))
    if pitch != b.strides[0] or not isinstance(pitch, int):  # An argument's rows never overlap.
        return pitch == b.strides[0] and pitch not in getattr(gap, "free_symbols", ())
    ends = [
        sum((n - 1) * step for n, step in zip(v.shape[1:], v.strides[1:], strict=True))
        for v in (a, b)
    ]
    return (
        all(isinstance(n, int) for n in (gap, *ends)) and max(gap + ends[0], ends[1] - gap) < pitch
    )


AFTER_LINEAR: dict[tuple[str, str], _Join] = {
    ("linear", "silu_and_mul"): _gating,
    ("linear", "gated_activation"): _gating,
    ("linear", "quantize_rows"): _quantizing,
}
OTHERS: dict[tuple[str, str], _Join] = {
    ("rms_norm", "linear"): _normalizing,
    ("rms_norm", "fused_linear"): _normalizing,
    ("rotary_embedding", "write_kv"): _caching,
}
