"""The quantizers: the fused row kernel with a sink that stores codes."""

from collections.abc import Iterator, Mapping
from typing import Any

from kernmill.runtime.dtypes import FP8_MAX
from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch
from kernmill.templates.operands import Real, View
from kernmill.templates.rows import fused
from kernmill.templates.rows.fused import Stages
from kernmill.templates.symbolic import ceil_div, most

_WITHIN_A_WARP = (16, 32, 64, 128, 256)  # Groups that a segment can hold several of.
_CODES = {"fp8": "fp8", "int8": "i8", "nvfp4": "e2m1"}


def _width(call: Call) -> int:
    return call["x"].shape[-1] // (2 if call["activation"] else 1)


def _group(call: Call) -> int:
    return min(call["group"] or _width(call), _width(call))


def _source(call: Call, sink: str, codes: str) -> tuple[Stages, dict[str, Any]]:
    """What comes before the quantizer, and the arguments of that."""
    stepwise, weight = bool(call["stepwise"]), call["norm_weight"]
    gate, norm = "first" if call["activation"] else None, "rms" if weight else None
    round_sum = stepwise and sink == "static"  # As in vLLM, whose dynamic ones do not round it.
    stages = Stages(call["activation"], gate, norm, False, stepwise, round_sum, sink, codes)
    args = {name: call[name] for name in ("x", "residual", "eps", "counts", "out")}
    return stages, args | {"weight": weight}


def static(call: Call, target: Target, scale: View, **more: View | None) -> Launch:
    stages, args = _source(call, "static", call["out"].dtype)
    scale_rows = most(ceil_div(call["x"].rows, most(scale.shape[0], 1)), 1)
    return fused.launch(
        stages,
        args | more | {"scale": scale, "scale_rows": scale_rows},
        target,
        group=_width(call) // scale.shape[1],
        truncate=False,
    )


def dynamic(
    call: Call,
    target: Target,
    codes: str,
    more: Mapping[str, Any],
    faults: Mapping[str, str] | None = None,
) -> Launch:
    stages, args = _source(call, "dynamic", codes)
    group = 16 if codes == "e2m1" else _group(call)
    shared = group in _WITHIN_A_WARP
    return fused.launch(
        stages,
        {**args, **more},
        target,
        segment=None if shared else group,
        least_threads=group // 8 if shared else 1,
        faults=faults,
        group=group,
        marks_nan=call.op == "quantize_rows" and codes != "fp8",  # Those codes cannot hold it.
        swizzled=call.op == "_quantize_swizzled",
        truncate=bool(call["truncate"]),
        power_of_two=bool(call["power_of_two"]),
    )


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
