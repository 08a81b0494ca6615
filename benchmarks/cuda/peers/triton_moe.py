"""vLLM's Triton MoE kernel, with its default tiles and with those tuned for the H100 and H200."""

import json
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import triton.language as tl
from torch import Tensor
from vllm import _custom_ops as ops

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Moe, Problem
from benchmarks.cuda.problems.problem import FP8
from benchmarks.cuda.problems.weights import GROUP, Matrix
from benchmarks.cuda.timing import Run

fused_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")

VERSION = vllm_steps.VERSION
_CARDS = {"H100": "NVIDIA_H100_80GB_HBM3", "H200": "NVIDIA_H200"}
_BLOCK = [GROUP, GROUP]


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Moe(format="bf16" | "fp8"):
            return {name: partial(_moe, problem, tile) for name, tile in _tiles(problem).items()}
    return {}


def _tiles(p: Moe) -> dict[str, dict[str, int]]:
    _, count, top, hidden, inner = p.experts
    types = ("fp8_w8a8", _BLOCK) if p.format == "fp8" else (None, None)
    found = {"Triton": fused_moe.get_default_config(p.tokens, count, inner, hidden, top, *types)}
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if p.format == "fp8" else ""
    for card, device in _CARDS.items():
        name = f"E={count},N={inner},device_name={device}{suffix}.json"
        if (path := Path(str(fused_moe.__file__)).parent / "configs" / name).exists():
            tuned = {int(m): t for m, t in json.loads(path.read_text()).items() if m.isdigit()}
            found[f"Triton, {card}'s tiles"] = tuned[min(tuned, key=lambda m: abs(m - p.tokens))]
    return found


def _moe(p: Moe, tile: dict[str, int], copy: int) -> Run:
    (w13, w2), ids, is_fp8 = p.weights, p.ids(copy), p.format == "fp8"
    block_m = tile["BLOCK_SIZE_M"]
    is_sparse = (
        4 * p.rows <= p.experts.total
    )  # Then vLLM gives each row a block, and sorts nothing.
    unsorted = None, ids.view(-1), p.ints([p.rows * block_m])

    def run() -> Tensor:
        blocks = unsorted if is_sparse else vllm_steps.sort_into_blocks(p, ids, block_m)

        def gemm(w: Matrix, a: Tensor, a_scales: Tensor | None = None) -> Tensor:
            out = torch.empty(*ids.shape, w.shape[1], dtype=p.x.dtype, device=p.device)
            fused_moe.invoke_fused_moe_triton_kernel(
                *(a, w.codes, out, a_scales, w.scales if is_fp8 else None, p.shares, *blocks),
                mul_routed_weight=w is w2,
                top_k=1 if w is w2 else p.experts.top,
                config=tile,
                compute_type=tl.bfloat16,
                use_fp8_w8a8=is_fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=_BLOCK if is_fp8 else None,
            )
            return out.view(p.rows, -1)

        if is_fp8:
            h = gemm(w13, *vllm_steps.quantize_groups(p.x))
            y = gemm(w2, *ops.silu_and_mul_per_block_quant(h, GROUP, FP8))
        else:
            y = gemm(w2, vllm_steps.activate(p, gemm(w13, p.x)))
        return vllm_steps.sum_experts(p, y)

    return run
