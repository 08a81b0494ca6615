"""The quantizers that write into tensors which engines lay out in their own ways."""

from collections.abc import Iterator
from dataclasses import replace

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, bad_index, sole_kernels
from kernmill.templates.operands import temporary
from kernmill.templates.quant.quantizers import dynamic, full_range, static, unmet
from kernmill.templates.symbolic import least


def _quantize_static(call: Call, target: Target) -> Iterator[Launch]:
    yield static(call, target, call["scale"], zero=call["zero"])


def _quantize_dynamic(call: Call, target: Target) -> Iterator[Launch]:
    rank = len(call["scales"].shape)
    more = {name: call[name] for name in ("zeros", "limit", "top", "min_scale")}
    more["scales"] = call["scales"].drop_axes(rank - 1, rank)
    yield dynamic(call, target, call["out"].dtype, more)


def _quantize_tensor(call: Call, target: Target) -> Iterator[Launch]:
    """The scale is the largest of those that the rows would have."""
    x, codes = call["x"], call["out"].dtype
    of_rows = temporary("f32", *x.shape[:-1], 1)
    yield dynamic(call, target, codes, {"out": None, "scales": of_rows} | full_range(codes))
    args = {"numbers": replace(of_rows, shape=(x.rows,), strides=(1,)), "out": call["scale"]}
    yield Launch("compat/quant/largest.cc.j2", least(x.rows, 1), args, ("out",), team=256)
    yield static(call, target, call["scale"].insert_axes(0, [1]))


def _quantize_swizzled(call: Call, target: Target) -> Iterator[Launch]:
    more = {name: call[name] for name in ("scales", "global_scale", "starts", "scale_starts")}
    faults = {
        "BAD_ROW": bad_index(call.op, "scale_starts", "separate rows that scales has room for")
    }
    yield dynamic(call, target, "e2m1", more, faults)


KERNELS = sole_kernels("rows", _quantize_static, _quantize_tensor, _quantize_swizzled)
KERNELS += [Kernel("_quantize_dynamic", "rows", "tuned", _quantize_dynamic, unmet=unmet)]
