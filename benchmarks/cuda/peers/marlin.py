"""Marlin, vLLM's mma.sync GEMM for 4-bit weights, dense and grouped."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Linear, Moe, Problem
from benchmarks.cuda.problems.problem import BF16
from benchmarks.cuda.problems.weights import Matrix
from benchmarks.cuda.timing import Run

VERSION = vllm_steps.VERSION
_NO_EXTRAS = dict.fromkeys(("a_scales", "global_scale", "g_idx", "perm"))


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="int4"):
            return {"Marlin": partial(_linear, problem)}
        case Moe(format="int4" | "mxfp4"):
            return {"Marlin, grouped": partial(_moe, problem)}
    return {}


def _pack(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """One matrix: codes [N, K / 8] in int32, and scales [N, groups] in bf16 or as exponents."""
    n, k, is_mx = len(codes), 8 * codes.shape[1], scales.dtype == torch.uint8
    packed = ops.gptq_marlin_repack(codes.T.contiguous(), codes.new_empty(0), k, n, 4)
    scales = scales.view(torch.float8_e8m0fnu).to(BF16) if is_mx else scales
    scales = marlin_utils.marlin_permute_scales(scales.T.contiguous(), k, n, k // scales.shape[1])
    return packed, marlin_utils_fp4.mxfp4_marlin_process_scales(scales) if is_mx else scales


def _locks(p: Problem, blocks_an_sm: int) -> Tensor:
    return p.ints([0] * blocks_an_sm * torch.cuda.get_device_properties().multi_processor_count)


def _linear(p: Linear, copy: int) -> Run:
    codes, scales = p.copy_of("Marlin", copy, lambda: _pack(p.weight.codes, p.weight.scales))
    return partial(
        ops.marlin_gemm,
        a=p.x,
        c=None,
        b_q_weight=codes,
        b_bias=None,
        b_scales=scales,
        b_zeros=None,
        workspace=_locks(p, 1),
        b_q_type=scalar_types.uint4b8,
        size_m=p.m,
        size_n=p.n,
        size_k=p.k,
        use_fp32_reduce=True,
        **_NO_EXTRAS,
    )


def _pack_experts(w: Matrix, bias: Tensor | None, n: int, k: int) -> dict[str, Any]:
    """Padded to [n, k], as arguments of the grouped GEMM."""

    def padded(part: Tensor, value: int) -> Tensor:
        columns = part.shape[2] * k // w.shape[2]
        return functional.pad(part, (0, columns - part.shape[2], 0, n - part.shape[1]), value=value)

    assert w.sample.scales is not None
    each = map(_pack, padded(w.sample.codes, 0).view(torch.int32), padded(w.sample.scales, 127))
    codes, scales = zip(*each, strict=True)
    stacked = torch.stack([part.view(torch.uint8) for part in scales]).view(scales[0].dtype)
    if bias is not None:
        bias = marlin_utils.marlin_permute_bias(functional.pad(bias, (0, n - bias.shape[1])))
    parts = {"b_qweight": w.repeated(torch.stack(codes)), "b_scales": w.repeated(stacked)}
    return parts | {"b_bias": bias, "b_qzeros": None, "size_n": n, "size_k": k} | _NO_EXTRAS


def _moe(p: Moe, copy: int) -> Run:
    """vLLM pads gpt-oss's sizes. Padding x is left out of the time."""
    _, count, top, hidden, inner = p.experts
    wide, long = -(-hidden // 256) * 256, -(-inner // 128) * 128
    sizes = (2 * long, wide), (wide, long)
    parts = zip(p.weights, p.biases, sizes, strict=True)
    up, down = p.kept("Marlin", lambda: [_pack_experts(w, bias, *size) for w, bias, size in parts])
    x, ids, locks = functional.pad(p.x, (0, wide - hidden)), p.ids(copy), _locks(p, 4)
    block_m = next((size for size in (8, 16, 32, 48) if p.rows / count < 0.9 * size), 64)

    def run() -> Tensor:
        rows, experts, total = vllm_steps.sort_into_blocks(p, ids, block_m)

        def gemm(a: Tensor, weight: dict[str, Any]) -> Tensor:
            return ops.moe_wna16_marlin_gemm(
                a,
                p.empty(p.rows, weight["size_n"]),
                **weight,
                workspace=locks,
                sorted_token_ids=rows,
                expert_ids=experts,
                num_tokens_past_padded=total,
                topk_weights=p.shares,
                moe_block_size=block_m,
                top_k=1 if weight is down else top,
                mul_topk_weights=weight is down,
                b_q_type=scalar_types.float4_e2m1f if p.is_oss else scalar_types.uint4b8,
                size_m=len(a),
                is_k_full=True,
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
            )

        y = gemm(vllm_steps.activate(p, gemm(x, up)), down)
        return vllm_steps.sum_experts(p, y)[:, :hidden]

    return run
