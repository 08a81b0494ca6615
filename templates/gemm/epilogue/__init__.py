"""The steps of the epilogue, as hooks. hook.h.j2 prints their sum as one functor."""

from dataclasses import replace

from kernmill.templates.gemm.config import NO_HOOK, Gating, Hook, Operand
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Real, View
from kernmill.templates.rows.config import Stages

_CONSTANTS = {"alpha": 1.702, "limit": 7, "threshold": 0}  # Of activations, unless a call has them.
SQUARED_RELU = Hook(("acc = acc < 0.0f ? 0.0f : acc * acc;",))


def _by_column(name: str, view: View) -> Operand:
    """From [N], [experts, N], or a packed weight's [experts, panels, 1, 16]."""
    if len(view.shape) == 1:
        view = view.insert_axes(0, [1])
    elif len(view.shape) == 4:
        view = replace(
            view, shape=(view.shape[0], 16 * view.shape[1]), strides=(view.strides[0], 1)
        )
    return Operand(name, "column", view)


def operand(name: str, view: View) -> Operand | None:
    """For a view that has been broadcast to the result's shape, unless its rows are strided."""
    *leading, step = view.strides
    if step not in (0, 1):
        return None
    if step == 1 and all(stride == 0 for stride in leading):
        return _by_column(name, view.drop_axes(0, -1))
    return Operand(name, "element" if step else "row", by_rows(view))


def by_rows(view: View) -> View:
    """With two axes if it is dense, which spares the kernel a division for each of the others."""
    width = view.shape[-1]
    return replace(view, shape=(view.rows, width), strides=(width, 1)) if view.is_dense else view


def weight_zero_point(zeros: View | None, offset: int, x_sums: View) -> Hook:
    """Takes zeros + offset off every code of the weight. It comes first, and is exact."""
    operands = [Operand("x_sum", "row", x_sums, "source", "i32")]
    operands += [_by_column("weight_zero", zeros)] if zeros else []
    zero = f"(i32(column.weight_zero) + {offset})" if zeros else offset
    return Hook((f"acc = dot - {zero} * row.x_sum;",), tuple(operands))


def weight_scale(scales: View) -> Hook:
    return Hook(("acc *= column.weight_scale;",), (_by_column("weight_scale", scales),))


def global_scale(scales: View) -> Hook:
    """NVFP4's second level. A negative one divides."""
    scale = "column.global_scale"
    body = f"acc *= {scale} < 0.0f ? -1.0f / {scale} : {scale};"
    return Hook((body,), (_by_column("global_scale", scales),))


def activation_scale(scales: View) -> Hook:
    operand = Operand("activation_scale", "row", scales, "source")
    return Hook(("acc *= row.activation_scale;",), (operand,))


def activation_zero_point(zeros: View, scales: View, weight_sums: View) -> Hook:
    operands = (
        Operand("x_zero", "row", zeros.insert_axes(1, [1]), "x"),
        Operand("x_scale", "row", scales, "x"),
        _by_column("weight_sum", weight_sums),
    )
    return Hook(("acc -= column.weight_sum * (row.x_scale * row.x_zero);",), operands)


def router_weight(shares: View) -> Hook:
    """From [tokens, choices]."""
    operand = Operand("share", "row", shares.insert_axes(2, [1]), "choice")
    return Hook(("acc *= row.share;",), (operand,))


def bias(values: View) -> Hook:
    return Hook(("acc += column.bias;",), (_by_column("bias", values),))


def gating(call: Call, hook: Hook = NO_HOOK) -> Gating:
    """From the arguments that a call has in common with `gated_activation`."""
    stages = Stages(call["activation"], call["gate"], stepwise=bool(call["stepwise"]))
    constants = {name: call[name] or Real.of(usual) for name, usual in _CONSTANTS.items()}
    return Gating(stages, constants, hook)
