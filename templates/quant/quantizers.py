"""The quantizers: the fused row kernel with a sink that stores codes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kernmill.runtime.dtypes import FP8_MAX
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.operands import Real, View
from kernmill.templates.rows import fused
from kernmill.templates.rows.config import Quantizer, Stages
from kernmill.templates.symbolic import ceil_div, most

_WITHIN_A_WARP = (16, 32, 64, 128, 256)  # Groups that a segment can hold several of.
_CODES = {"fp8": "fp8", "int8": "i8", "nvfp4": "e2m1"}


def _width(call: Call) -> int:
    return call["x"].shape[-1] // (2 if call["activation"] else 1)


def _group(call: Call) -> int:
    return min(call["group"] or _width(call), _width(call))


def _source(call: Call, quantizer: Quantizer) -> tuple[Stages, dict[str, Any]]:
    """What comes before the quantizer, and the arguments of that."""
    stepwise, weight = bool(call["stepwise"]), call["norm_weight"]
    gate, norm = "first" if call["activation"] else None, "rms" if weight else None
    round_sum = stepwise and quantizer.scales == "static"  # vLLM's dynamic ones do not round it.
    stages = Stages(call["activation"], gate, norm, stepwise=stepwise, round_sum=round_sum)
    args = {name: call[name] for name in ("x", "residual", "eps", "counts", "out")}
    return stages, args | {"weight": weight}


def static(call: Call, target: Target, scale: View, **more: View | None) -> Launch:
    quantizer = Quantizer("static", call["out"].dtype, _width(call) // scale.shape[1])
    stages, args = _source(call, quantizer)
    scale_rows = most(ceil_div(call["x"].rows, most(scale.shape[0], 1)), 1)
    args |= more | {"scale": scale, "scale_rows": scale_rows}
    return fused.launch(stages, args, target, quantizer)


def dynamic(
    call: Call,
    target: Target,
    codes: str,
    more: Mapping[str, Any],
    faults: Mapping[str, str] | None = None,
) -> Launch:
    quantizer = Quantizer(
        "dynamic",
        codes,
        group := 16 if codes == "e2m1" else _group(call),
        truncate=bool(call["truncate"]),
        power_of_two=bool(call["power_of_two"]),
        marks_nan=call.op == "quantize_rows" and codes != "fp8",
        swizzled=call.op == "_quantize_swizzled",
    )
    stages, args = _source(call, quantizer)
    segment, least_threads = (None, group // 8) if group in _WITHIN_A_WARP else (group, 1)
    launch = fused.launch(stages, {**args, **more}, target, quantizer, segment, least_threads)
    return replace(launch, faults=faults or {})


def full_range(codes: str) -> dict[str, Real]:
    return {"top": Real.of(FP8_MAX if codes == "fp8" else 127), "min_scale": Real.of(0)}


def _quantize_rows(call: Call, target: Target) -> Iterator[Launch]:
    codes, scales = _CODES[call["format"]], call["scales_out"]
    if call["scale"]:
        yield static(call, target, call["scale"].insert_axes(0, [1]), scales=scales)
        return
    more = {"scales": scales, "zeros": call["zeros"], "global_scale": call["global_scale"]}
    yield dynamic(call, target, codes, more | full_range(codes))


def unmet(call: Call, target: Target) -> Iterator[str]:
    if call["norm_weight"] and _group(call) not in (*_WITHIN_A_WARP, _width(call)):
        yield f"needs, after a norm, a group of 16, 32, 64, 128 or 256, not {call['group']}"


KERNELS = (Kernel("quantize_rows", "rows", "tuned", _quantize_rows, unmet=unmet),)
