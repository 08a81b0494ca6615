"""Humming's quantized GEMMs, dense and grouped. vLLM's kernels sort and sum a MoE layer's rows."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import humming
import torch
from humming.forward import humming_forward, may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Linear, Moe, Problem
from benchmarks.cuda.problems.moe import OSS_ALPHA, OSS_LIMIT
from benchmarks.cuda.problems.problem import BF16
from benchmarks.cuda.problems.weights import GROUP, Matrix
from benchmarks.cuda.timing import Run

VERSION = f"Humming {humming.__version__}"
_FP8 = {"dtype": "float8e4m3", "group_size": GROUP}
_SCHEMAS = {  # Of the weight, and of x.
    "int4": ({"dtype": "uint4", "group_size": GROUP}, None),
    "mxfp4": ({"quant_method": "mxfp4"}, None),
    "fp8": (_FP8 | {"group_size_n": GROUP, "scale_dtype": "float32"}, _FP8),
}
_TENSORS = "weight", "weight_scale", "zero_point", "bias", "weight_scale_2", "locks"
_SILU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}
_GATE, _UP = f"fminf(a, {OSS_LIMIT}f)", f"fmaxf(fminf(b, {OSS_LIMIT}f), -{OSS_LIMIT}f)"
_GATED = f"__fdividef({_GATE}, 1.f + __expf(-{OSS_ALPHA}f * {_GATE}))"
_SWIGLU_OAI = {
    "activation_type": "binary_interleaved",
    "activation_impl": f"{_GATED} * ({_UP} + 1.f)",
}


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="int4"):
            return {"Humming": partial(_linear, problem)}
        case Linear(format="fp8"):
            by_columns = partial(_linear, problem, use_m_major_input_scale=True)
            return {"Humming": partial(_linear, problem), "Humming, scales by columns": by_columns}
        case Moe(format="int4" | "mxfp4" | "fp8"):
            found: Contenders = {"Humming": partial(_indexed, problem)}
            if problem.tokens >= 256:
                found["Humming, grouped"] = partial(_grouped, problem)
            return found
    return {}


class _Layer(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]

    def bind(self, rows: int, **compute: Any) -> tuple[Callable[..., Tensor], int]:
        """The call with the tile that Humming's rules give for so many rows, and its BLOCK_M.

        Naming the tile spares compiling those of all other sizes.
        """
        rules = get_heuristics_config(self.config, **compute)
        tile = next(tile for low, high, tile in rules if low < rows <= high)
        options = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tile)}
        call = partial(humming_forward, self.config, **self.tensors, **options)
        return call, tile["block_shape"][0]


def _pack(w: Matrix, bias: Tensor | None = None) -> _Layer:
    *experts, n, k = w.shape
    count, padding = experts[0] if experts else None, (256, 128)
    with torch.device(w.device):
        layer = HummingLayer(n, k, *_SCHEMAS[w.format], *padding, count, bias is not None, BF16)
    layer.weight.data.copy_(w.codes.view(layer.weight.dtype))
    layer.weight_scale.data.copy_(w.scales)
    if bias is not None:
        layer.bias.data.copy_(bias)
    layer.transform()
    tensors = {name: t.data for name in _TENSORS if (t := getattr(layer, name, None)) is not None}
    return _Layer(layer.humming_config, tensors)


def _linear(p: Linear, copy: int, **compute: bool) -> Run:
    config, tensors = p.kept("Humming", lambda: _pack(p.weight))
    layer = _Layer(config, p.copy_of("Humming's tensors", copy, lambda: tensors))
    return partial(layer.bind(p.m, **compute, gemm_type="dense")[0], p.x)


def _gemms(p: Moe, layout: str) -> list[tuple[Callable[..., Tensor], int]]:
    """The two GEMMs, each with its BLOCK_M. The second gates its input as it quantizes it."""

    def bind(layer: _Layer, activation: dict[str, str]) -> tuple[Callable[..., Tensor], int]:
        call, block_m = layer.bind(p.rows, gemm_type=layout)

        def gemm(a: Tensor, **rows: Any) -> Tensor:
            a, scales, _ = may_process_input(layer.config, a, **activation)
            return call(a, input_scale=scales, valid_shape_m=p.rows, **rows)

        return gemm, block_m

    up, down = p.kept("Humming", lambda: list(map(_pack, p.weights, p.biases)))
    return [bind(up, {}), bind(down, _SWIGLU_OAI if p.is_oss else _SILU)]


def _indexed(p: Moe, copy: int) -> Run:
    """The GEMM gathers its rows."""
    ((up, up_m), (down, down_m)), ids = _gemms(p, "indexed"), p.ids(copy)

    def sort(block_m: int) -> dict[str, Tensor]:
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        return dict(zip(names, vllm_steps.sort_into_blocks(p, ids, block_m), strict=True))

    def run() -> Tensor:
        blocks = sort(up_m)
        h = up(p.x, top_k=p.experts.top, **blocks)
        y = down(h, top_k=1, **(blocks if down_m == up_m else sort(down_m)))
        return moe_fused_mul_sum(y.view(*ids.shape, -1), p.shares)

    return run


def _grouped(p: Moe, copy: int) -> Run:
    """The rows are first copied into their experts' order."""
    ((up, _), (down, _)), ids = _gemms(p, "grouped_contiguous"), p.ids(copy)
    _, count, top, hidden, _ = p.experts
    sources = torch.arange(p.rows, dtype=ids.dtype, device=p.device).view_as(ids)

    def run() -> Tensor:
        x, starts = p.empty(p.rows, hidden), p.empty(count + 1, dtype=torch.int64)
        places, order = torch.empty_like(ids), ids.new_empty(p.rows)
        permute, unpermute = torch.ops._moe_C.moe_permute, torch.ops._moe_C.moe_unpermute
        permute(p.x, ids, sources, None, count, count, top, x, starts, places, order)
        y, out = down(up(x, expert_layout=starts), expert_layout=starts), torch.empty_like(p.x)
        unpermute(y, p.shares, places, starts, top, out)
        return out

    return run
