"""DeepGEMM, with vLLM's quantizers and its sorting of rows. vLLM's wheel has a copy."""

from functools import partial

from torch import Tensor
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.quantization.utils import fp8_utils

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Linear, Moe, Problem
from benchmarks.cuda.timing import Run

try:
    import deep_gemm
except ImportError:
    from vllm.third_party import deep_gemm

VERSION = f"DeepGEMM {deep_gemm.__version__}"
deep_gemm.set_pdl(True)


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="fp8"):
            return {"DeepGEMM": partial(_linear, problem)}
        case Moe(format="fp8") if problem.tokens >= 256:  # Each expert is padded to 128 rows.
            return {"DeepGEMM, grouped": partial(_moe, problem)}
    return {}


def _linear(p: Linear, copy: int) -> Run:
    weight = p.copy_of("checkpoint", copy, lambda: (p.weight.codes, p.weight.scales))

    def run() -> Tensor:
        x, out = vllm_steps.quantize_groups(p.x, by_columns=True, aligned=True), p.empty(p.m, p.n)
        deep_gemm.fp8_gemm_nt(x, weight, out)
        return out

    return run


def _moe(p: Moe, copy: int) -> Run:
    (w13, w2), ids = p.weights, p.ids(copy)
    gemm = deep_gemm.m_grouped_fp8_gemm_nt_contiguous

    def run() -> Tensor:
        x, scales, owners, places, _ = deep_gemm_utils.deepgemm_moe_permute(
            *vllm_steps.quantize_groups(p.x), ids, p.experts.total, None, None
        )
        h, y = (p.empty(len(x), weight.shape[1]) for weight in p.weights)
        gemm((x, scales), (w13.codes, w13.scales), h, owners)
        gated = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(h, use_ue8m0=False)
        gemm(gated, (w2.codes, w2.scales), y, owners)
        out = p.empty(*p.x.shape)
        deep_gemm_utils.deepgemm_unpermute_and_reduce(y, ids, p.shares, places, None, out)
        return out

    return run
