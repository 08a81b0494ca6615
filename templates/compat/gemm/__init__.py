"""Kernels that read engines' own formats as they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernmill.runtime.weights.formats import E2M1
from kernmill.targets import Target
from kernmill.templates import gemm
from kernmill.templates.compat.gemm import gemv, repack
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.gemm.prologue import as_floats
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, sole_kernels, team_for
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import ceil_div


def _by_rows(template: str, args: dict[str, Any], **constants: Any) -> Launch:
    out = args["out"]
    return Launch(
        f"compat/gemm/{template}.cc.j2",
        units=out.rows,
        args=args,
        writes=("out",),
        constants={"width": out.shape[-1], **constants},
        work=4 * out.shape[-1],
        team=team_for(out.shape[-1]),
    )


def _widened(call: Call, target: Target) -> View:
    return as_floats(call["out"].dtype, call["x"].rows, call["weight"].shape[-1], target)


def _scaled_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x, zero = call["x"], call["x_zero"]
    mode = "fp8" if x.dtype == "fp8" else "int8"
    given = {"x_scale": call["x_scale"].drop_axes(2, 3), "x_zero": zero and zero.drop_axes(1, 2)}
    problem = Problem(x, call["weight"], call["bias"], call["out"], mode, **given)
    yield from backend.launches(problem, target)


def _fp4_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    """A code times its scale is exact in 16 bits. alpha joins the scales of the weight's rows."""
    x, weight = _widened(call, target), call["weight"]
    args = {"x": call["x"], "scales": call["x_scale"], "alpha": call["alpha"], "out": x}
    faults = {"NO_TILE": bad_index(call.op, "x", "a row that has scales")}
    yield replace(_by_rows("widen_fp4", args, element=E2M1), faults=faults)
    stored = weight.parts["row_scales"]
    factors, length = temporary("f32", *stored.shape), stored.size
    args = {"stored": stored, "alpha": call["alpha"], "out": factors}
    units, constants = ceil_div(length, 2048), {"length": length}
    yield Launch("compat/gemm/row_scales.cc.j2", units, args, ("out",), constants, team=256)
    weight = replace(weight, buffers=tuple((weight.parts | {"row_scales": factors}).values()))
    yield from backend.launches(Problem(x, weight, None, call["out"], None), target)


def _widen_ranges(call: Call, target: Target) -> Iterator[Launch]:
    ranges = {name: call[name] for name in ("scales", "starts", "sizes", "scale_starts")}
    args = {"x": call["codes"], **ranges, "out": call["x"]}
    launch = _by_rows("widen_fp4", args, element=E2M1, experts=call["starts"].shape[0])
    yield replace(launch, faults={"BAD_ROW": bad_index(call.op, "scale_starts", "rows of scales")})


def _row_scaled_linear(backend: Backend, call: Call, target: Target) -> Iterator[Launch]:
    x = _widened(call, target)
    yield _by_rows("scale_rows", {"x": call["x"], "scales": call["x_scale"], "out": x})
    yield from backend.launches(Problem(x, call["weight"], call["bias"], call["out"], None), target)


def _sigmoid_gate(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("sigmoid_gate", call.tensors(), k=call["x"].shape[-1])


def _dequantize_awq(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("awq", call.tensors(), group=call["qweight"].rows // call["scales"].rows)


def _dequantize_gguf(call: Call, target: Target) -> Iterator[Launch]:
    yield _by_rows("gguf", call.tensors(), **repack.gguf_constants(call["type"]))


def _dequantize_by_index(call: Call, target: Target) -> Iterator[Launch]:
    constants = {name: call[name] for name in ("source", "bits", "offset")}
    faults = {"BAD_GROUP": bad_index(call.op, "g_idx", "-1 or a group")}
    yield replace(_by_rows("by_index", call.tensors(), **constants), faults=faults)


KERNELS = (
    *gemv.KERNELS,
    *gemm.kernels("_scaled_linear", _scaled_linear),
    *gemm.kernels("_fp4_linear", _fp4_linear),
    *gemm.kernels("_row_scaled_linear", _row_scaled_linear),
    *sole_kernels("rows", _widen_ranges, _sigmoid_gate),
    *sole_kernels("rows", _dequantize_awq, _dequantize_gguf, _dequantize_by_index),
    Kernel("_repack", "panels", "tuned", repack.launches),
)
