"""OpenVINO, with inputs and outputs shared with torch."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.cpu.case import Case, Unavailable
from benchmarks.cpu.workloads import Attention, QuantizedGemm

_BLOCK_SIZE = 32  # The only one that its CPU kernel takes.
# For a type of cache: the dtypes of a step's tensors and of the cache, and the plugin's precision.
_ATTENTION_TYPES = {
    "f16": (torch.float32, torch.float16, "f32"),
    "bf16": (torch.bfloat16, torch.bfloat16, "bf16"),
}


@cache
def _modules() -> tuple[Any, Any]:
    """openvino and its opset."""
    # Importing openvino reports usage over the network, unless this module cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
        import openvino.opset13
    except ImportError as why:
        raise Unavailable(f"{why.name} is not installed") from None
    return openvino, openvino.opset13


def _share(tensor: Tensor) -> Any:
    ov, _ = _modules()
    if tensor.dtype == torch.bfloat16:  # Which NumPy lacks.
        return ov.Tensor(tensor.view(torch.float16).numpy(), list(tensor.shape), ov.Type.bf16)
    return ov.Tensor(tensor.numpy(), shared_memory=True)


def _compile(
    node: Any, feeds: list[tuple[Any, Tensor]], nbytes: int, precision: str, **config: object
) -> Case:
    """Each parameter of the graph reads its paired tensor in place."""
    ov, _ = _modules()
    config |= {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    model = ov.Model([node.output(0)], [parameter for parameter, _ in feeds])
    request = ov.Core().compile_model(model, "CPU", config).create_infer_request()
    shared = [_share(t) for _, t in feeds]
    request.set_input_tensors(dict(enumerate(shared)))

    def run(_alive: object = (shared, feeds)) -> Any:  # The request holds bare pointers.
        return request.infer(share_outputs=True)

    def result(outputs: Any) -> Tensor:
        tensor = torch.from_numpy(outputs[0])
        return tensor if tensor.dtype == torch.float32 else tensor.view(torch.bfloat16)

    return Case(run, nbytes, result)


def gemm(work: QuantizedGemm, precision: str = "f32", int8_activations: bool = True) -> Case:
    """The plugin recognizes this dequantization pattern and keeps the weights compressed."""
    (ov, ops), grid = _modules(), work.weight
    kind = ov.Type.u4 if grid.bits == 4 else ov.Type.u8
    groups = [work.k // grid.group] if grid.group < work.k else []
    codes = ov.Tensor(kind, ov.Shape([work.n, *groups, grid.group]))
    codes.data.reshape(-1)[:] = grid.packed.flatten().numpy()
    scales = grid.scales(grid.group).view(work.n, *groups, 1).half()
    zero = ops.convert(ops.constant([grid.zero], kind), "f16")
    weight = ops.subtract(ops.convert(ov.op.Constant(codes), "f16"), zero)
    weight = ops.multiply(weight, ops.constant(scales.numpy()))
    if groups:
        weight = ops.reshape(weight, [work.n, work.k], False)
    x = ops.parameter([work.m, work.k], ov.Type.f32)
    product = ops.matmul(x, ops.convert(weight, "f32"), False, True)
    config = {} if int8_activations else {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    return _compile(product, [(x, work.x)], grid.nbytes, precision, **config)


def paged_attention(work: Attention, cache_type: str) -> Case:
    """The operation is private, and its inputs change between releases."""
    ov, ops = _modules()
    step_dtype, cache_dtype, precision = _ATTENTION_TYPES[cache_type]
    *caches, table = work.paged(_BLOCK_SIZE)
    pages = (table >= 0).sum(1)
    tensors = [
        *(t.flatten(0, 1).to(step_dtype) for t in work.new_tokens()),
        *(cache.to(cache_dtype).transpose(1, 2).contiguous() for cache in caches),
        torch.tensor(work.lengths).int() - work.queries,
        torch.arange(len(work.lengths) + 1).int() * work.queries,
        table[table >= 0],
        torch.cat([pages.new_zeros(1), pages.cumsum(0)]).int(),
    ]
    parameters = [ops.parameter([-1, *t.shape[1:]], _share(t).element_type) for t in tensors]
    off, no_ints, no_reals = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    options: list[Any] = [
        np.float32(work.scale),
        *(off, no_reals, np.int32(max(work.lengths))),  # Window, ALiBi and the longest context.
        *(no_ints, no_ints, no_ints, no_reals),  # Score window and cache rotation.
        *(no_reals, off, off, no_reals),  # Sparse attention and sinks.
        *(off, no_ints, no_ints, no_ints),  # Cache eviction.
        *(no_ints, np.zeros(0, np.uint8), no_ints),  # Token types and query-query bias.
    ]
    inputs = parameters + [ov.op.Constant(np.asarray(option)) for option in options]
    node = ov.op._PagedAttentionExtension([item.output(0) for item in inputs])
    for part in "kv":
        node.rt_info[f"num_{part}_heads"] = work.kv_heads
        node.rt_info[f"{part}_head_size"] = work.head_size
    feeds = list(zip(parameters, tensors, strict=True))
    return _compile(node, feeds, work.nbytes, precision, KV_CACHE_PRECISION=cache_type)
