"""ONNX Runtime, with inputs and outputs bound to torch's memory."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.case import Case, Unavailable
from benchmarks.cpu.workloads import Attention, Moe, QuantizedGemm

_CONTRIB = "com.microsoft"
_INT8_ACTIVATIONS, _FLOAT_ACTIVATIONS = 4, 0  # Values of `accuracy_level`.

Tensors = dict[str, Tensor]


@cache
def _modules() -> tuple[Any, Any]:
    """onnx and onnxruntime. Models share one thread pool, so that idle copies do not spin."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx
        import onnxruntime
    except ImportError as why:
        raise Unavailable(f"{why.name} is not installed") from None
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    return onnx, onnxruntime


def _node(op: str, inputs: str, outputs: str = "y", **attributes: object) -> Any:
    onnx, _ = _modules()
    return onnx.helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def _bind(
    nodes: list[Any], inputs: Tensors, constants: Tensors, outputs: Tensors
) -> Callable[[], Tensor]:
    """A function that runs `nodes` and returns the output named y."""
    onnx, runtime = _modules()
    helper = onnx.helper

    def describe(tensors: Tensors) -> list[Any]:
        code = helper.np_dtype_to_tensor_dtype
        return [
            helper.make_tensor_value_info(name, code(t.numpy().dtype), list(t.shape))
            for name, t in tensors.items()
        ]

    weights = [onnx.numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    graph = helper.make_graph(nodes, "peer", describe(inputs), describe(outputs), weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.use_per_session_threads = False
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, t in tensors.items():
            bind(name, "cpu", 0, t.numpy().dtype, list(t.shape), t.data_ptr())
    bound = inputs | outputs  # The binding holds bare pointers.

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return bound["y"]

    return run


def _nbytes(tensors: Tensors) -> int:
    return sum(t.nbytes for t in tensors.values())


def matmul_nbits(work: QuantizedGemm, group: int, int8_activations: bool = True) -> Case:
    grid = work.weight
    constants = {"w": grid.packed.view(work.n, work.k // group, -1), "s": grid.scales(group)}
    node = _node(
        "MatMulNBits",
        "x,w,s",
        domain=_CONTRIB,
        N=work.n,
        K=work.k,
        bits=grid.bits,
        block_size=group,
        accuracy_level=_INT8_ACTIVATIONS if int8_activations else _FLOAT_ACTIVATIONS,
    )
    run = _bind([node], {"x": work.x}, constants, {"y": torch.empty(work.m, work.n)})
    return Case(run, _nbytes(constants))


def matmul_integer(work: QuantizedGemm, bits: int) -> Case:
    """Without VNNI, u8 x s8 saturates unless the weights are cut to 7 bits."""
    codes, scale = work.weight.signed(bits)
    nodes = [
        _node("DynamicQuantizeLinear", "x", "q,step,zero"),
        _node("MatMulInteger", "q,w,zero", "sums"),
        _node("Cast", "sums", "real", to=1),
        _node("Mul", "step,s", "factor"),
        _node("Mul", "real,factor"),
    ]
    columns = work.weight.converted(("columns", bits), codes.T.contiguous)
    run = _bind(
        nodes, {"x": work.x}, {"w": columns, "s": scale}, {"y": torch.empty(work.m, work.n)}
    )
    return Case(run, codes.nbytes)


def attention(work: Attention, dtype: torch.dtype) -> Case:
    """Past and present share memory, so the step appends in place and copies no cache."""
    q, k, v = (t.to(dtype) for t in work.new_tokens())
    keys, values = (t.to(dtype, copy=True) for t in (work.k, work.v))
    inputs = {
        "q": q,
        "k": k,
        "v": v,
        "past_k": keys,
        "past_v": values,
        "last": torch.tensor(work.lengths, dtype=torch.int32) - 1,
        "total": torch.tensor([max(work.lengths)], dtype=torch.int32),
    }
    outputs = {"y": torch.empty_like(q), "present_k": keys, "present_v": values}
    node = _node(
        "GroupQueryAttention",
        ",".join(inputs),
        ",".join(outputs),
        domain=_CONTRIB,
        num_heads=work.heads,
        kv_num_heads=work.kv_heads,
    )
    return Case(_bind([node], inputs, {}, outputs), work.cache_bytes(dtype))


def moe(work: Moe, group: int) -> Case:
    def interleave(gate_and_up: Tensor) -> Tensor:
        return torch.stack(gate_and_up.chunk(2, 1), 2).flatten(1, 2)

    constants = {
        "w13": interleave(work.w13.packed),
        "s13": interleave(work.w13.scales(group)),
        "w2": work.w2.packed,
        "s2": work.w2.scales(group),
    }
    node = _node(
        "QMoE",
        "x,logits,w13,s13,,w2,s2",
        domain=_CONTRIB,
        k=work.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
        expert_weight_bits=4,
        block_size=group,
        accuracy_level=_INT8_ACTIVATIONS,
    )
    inputs = {"x": work.x, "logits": work.logits}
    run = _bind([node], inputs, constants, {"y": torch.empty_like(work.x)})
    return Case(run, _nbytes(constants))
