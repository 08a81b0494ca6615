"""The small kernels that vLLM runs around a GEMM or an attention. Their time is the peer's too."""

import torch
import vllm
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from benchmarks.cuda.problems import Moe
from benchmarks.cuda.problems.moe import OSS_ALPHA, OSS_LIMIT
from benchmarks.cuda.problems.problem import FP8
from benchmarks.cuda.problems.weights import GROUP

VERSION = f"vLLM {vllm.__version__}"


def quantize_groups(
    x: Tensor, by_columns: bool = False, aligned: bool = False
) -> tuple[Tensor, Tensor]:
    return per_token_group_quant_fp8(
        x, GROUP, column_major_scales=by_columns, tma_aligned_scales=aligned, use_ue8m0=False
    )


def quantize_queries(q: Tensor, scale: Tensor) -> Tensor:
    codes = torch.empty_like(q, dtype=FP8)
    torch.ops._C.static_scaled_fp8_quant(codes.flatten(1), q.flatten(1), scale)
    return codes


def sort_into_blocks(p: Moe, ids: Tensor, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows by expert, each block's expert, and the count of rows with their padding."""
    return moe_align_block_size(ids, block_m, p.experts.total)


def activate(p: Moe, h: Tensor) -> Tensor:
    out = p.empty(len(h), h.shape[1] // 2)
    if p.is_oss:
        torch.ops._C.swigluoai_and_mul(out, h, OSS_ALPHA, OSS_LIMIT)
    else:
        torch.ops._C.silu_and_mul(out, h)
    return out


def sum_experts(p: Moe, y: Tensor) -> Tensor:
    out = p.empty(p.tokens, y.shape[-1])
    ops.moe_sum(y.view(p.tokens, p.experts.top, -1), out)
    return out
