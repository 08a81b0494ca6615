"""What is generated for Vulkan and Metal, and the reason for all else."""

from collections.abc import Iterator

from kernmill.compiler.backend.spirv.operands import equal_sizes, on_device
from kernmill.compiler.graph import Graph, Region
from kernmill.compiler.passes.place import covers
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
_OTHERS = (
    "its definition loops over data, takes sizes from it, or stores bytes in an engine's layout,"
    " and torch-mlir lowers none of those"
)

TORCH_NAMES = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "exp", "log"),
    *("tanh", "sigmoid", "relu", "silu", "gelu", "clamp", "maximum", "where", "masked_fill"),
    *("lt", "gt", "add_", "mul_", "sum", "mean", "amax", "softmax", "matmul", "to", "clone", "cat"),
    *("view", "reshape", "flatten", "unsqueeze", "transpose", "slice", "select", "chunk"),
}


def unmet(step: Call | Region, graph: Graph) -> Iterator[str]:
    if isinstance(step, Region):
        names = (getattr(each.function, "_opname", None) for each in step.instructions)
        if others := sorted(set(filter(None, names)) - TORCH_NAMES):
            yield f"{', '.join(others)} is not among the torch ops that are known to build there"
    elif step.op in OPS:
        yield from _unmet_by_op(step, graph)
    if others := sorted({view.dtype for view in _tensors(step)} & {"e5m2", "u8"}):
        yield f"{others[0]} is not among the dtypes that are known to work there"


def _tensors(step: Call | Region) -> list[View]:
    """But for the buffers of weights."""
    if isinstance(step, Region):
        return [*step.views(), *(View.whole(output.storage) for output in step.outputs)]
    return [operand for operand in step.args.values() if isinstance(operand, View)]


def _unmet_by_op(call: Call, graph: Graph) -> Iterator[str]:
    op = OPS[call.op]
    if call.op not in OP_NAMES and not op.generated:
        yield _OTHERS
    for weight in (each.type for each in call.args.values() if isinstance(each, Packed)):
        if weight.sparse or weight.permuted:
            yield "a sparse or permuted Weight would be decoded into memory at every call"
    if any(call[name] for name in op.hooks):
        yield "only microkernels take score_mod and mask_mod"
    if call["act_quant"]:
        yield "only microkernels round activations for act_quant: leave it out"
    call = on_device(call, graph)
    for name in op.pinned:
        if isinstance(view := call[name], View) and not covers(view):
            yield f"{name} is part of a tensor, and would be copied: pass it as an argument"
    for equality in equal_sizes(call):
        yield f"it needs the sizes {equality.expected} and {equality.actual} to be known as equal"
