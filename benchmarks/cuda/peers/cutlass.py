"""vLLM's CUTLASS GEMM for block FP8."""

from functools import partial

from torch import Tensor
from vllm import _custom_ops as ops

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Contenders, Linear, Problem
from benchmarks.cuda.timing import Run

VERSION = vllm_steps.VERSION


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Linear(format="fp8"):
            return {"CUTLASS": partial(_linear, problem)}
    return {}


def _linear(p: Linear, copy: int) -> Run:
    codes, scales = p.copy_of("checkpoint", copy, lambda: (p.weight.codes, p.weight.scales))

    def run() -> Tensor:
        x, x_scales = vllm_steps.quantize_groups(p.x, by_columns=True)
        return ops.cutlass_scaled_mm(x, codes.T, x_scales, scales.T, p.x.dtype)

    return run
