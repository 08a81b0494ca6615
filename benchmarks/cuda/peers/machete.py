"""Machete, vLLM's wgmma GEMM for int4."""

from functools import partial

from torch import Tensor
from vllm import _custom_ops as ops
from vllm.scalar_type import scalar_types

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Linear, Problem
from benchmarks.cuda.problems.weights import GROUP
from benchmarks.cuda.timing import Run

VERSION = vllm_steps.VERSION


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="int4"):
            return {"Machete": partial(_linear, problem)}
    return {}


def _linear(p: Linear, copy: int) -> Run:
    int4, dtype = scalar_types.uint4b8, p.x.dtype

    def pack() -> tuple[Tensor, Tensor]:
        codes = ops.machete_prepack_B(p.weight.codes.T, dtype, int4, dtype)
        return codes, p.weight.scales.T.contiguous()

    codes, scales = p.copy_of("Machete", copy, pack)
    return partial(ops.machete_mm, p.x, codes, int4, b_group_scales=scales, b_group_size=GROUP)
