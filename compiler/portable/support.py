"""What is generated for Vulkan and Metal, and the reason for all else."""

from collections.abc import Iterator

from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.place import covers
from kernmill.compiler.portable.operands import equal_sizes, on_device
from kernmill.compiler.specs import OPS
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Packed, View

OP_NAMES = {
    *("rms_norm", "layer_norm", "activation", "gated_activation", "silu_and_mul"),
    *("rotary_embedding", "hadamard_transform", "write_kv", "paged_attention", "merge_attention"),
    *("linear", "batched_linear", "grouped_linear", "fused_experts", "sum_experts"),
    *("topk_softmax", "select_experts", "quantize_rows"),
    *("_add_branch", "_attention", "_delta_gates", "_dequantize_awq", "_merge_heads_first"),
    *("_penalize", "_route", "_row_scaled_linear", "_select_columns", "_sigmoid_gate"),
    *("_split_projections", "_write_rows"),
}
_LOOPS = "its definition has sizes or loops that depend on data, which torch-mlir cannot trace"
_NO_FP8 = "SPIR-V has no fp8, and IREE's own conversions mishandle overflow and NaN"
_NO_WEIGHTS = "only microkernels decode a quantized Weight: pass a tensor"

TORCH_NAMES = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "square", "reciprocal"),
    *("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "erf", "floor", "round"),
    *("relu", "silu", "gelu", "clamp", "minimum", "maximum", "where", "masked_fill"),
    *("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "bitwise_not"),
    *("add_", "sub_", "mul_", "div_", "copy_", "fill_", "zero_", "masked_fill_"),
    *("sum", "mean", "amax", "amin", "argmax", "softmax", "log_softmax", "topk", "sort"),
    *("layer_norm", "linear", "matmul", "mm", "bmm"),
    *("to", "type_as", "clone", "contiguous", "cat", "stack"),
    *("arange", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("t", "numpy_T", "transpose", "permute", "slice", "select", "chunk", "split"),
    "split_with_sizes",
}


def unmet(step: Call | Region, graph: Graph) -> Iterator[str]:
    if isinstance(step, Region):
        names = (getattr(each.function, "_opname", None) for each in step.instructions)
        if others := sorted(set(filter(None, names)) - TORCH_NAMES):
            yield f"{', '.join(others)} is not among the torch ops that are known to build there"
    elif step.op in OPS:
        yield from _unmet_by_op(step, graph)
    if any(view.dtype in ("fp8", "e5m2") for view in step.views()):
        yield _NO_FP8


def _unmet_by_op(call: Call, graph: Graph) -> Iterator[str]:
    op = OPS[call.op]
    if call.op not in OP_NAMES and not op.generated:
        yield _LOOPS
    if any(isinstance(operand, Packed) for operand in call.args.values()):
        yield _NO_WEIGHTS
    call = on_device(call, graph)
    for name in op.pinned:
        if isinstance(view := call[name], View) and not covers(view):
            yield f"{name} is part of a tensor, and would be copied: pass it as an argument"
    for equality in equal_sizes(call):
        yield f"it needs the sizes {equality.expected} and {equality.actual} to be known as equal"
