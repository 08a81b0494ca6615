"""How the tensor cores take NVFP4 and MXFP4 when the activations are rounded to them too."""

from dataclasses import replace

from kernmill.targets import Target
from kernmill.templates.gemm import epilogue, gpu_operands, prologue
from kernmill.templates.gemm.config import MmaOperands
from kernmill.templates.gemm.gpu_operands import BLOCK_K, GpuDecoder, Operands
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import round_up

MODES = ("nvfp4", "mxfp4")


def applies(problem: Problem, target: Target) -> bool:
    return problem.act_quant in MODES and "fp4_mma" in target.instructions


def prepare(problem: Problem) -> Operands:
    """The kernels see x as bytes, which their K counts: see mma/fp4.h.j2."""
    rows, length = problem.out.rows, round_up(problem.k, 2 * BLOCK_K) // 2
    made = {
        "values": temporary("u8", rows, length),
        "block_scales": temporary("u8", length // BLOCK_K, rows, 8),
        "terms": temporary("f32", rows, 2),
    }
    preparation = prologue.arranging(problem, made)
    gemm = problem.config(gathered=True, scales=epilogue.activation_scale(made["terms"]))
    mma = MmaOperands("bf16", 4, problem.act_quant, per_group=gpu_operands.per_group(problem))
    assert isinstance(problem.weight, Packed)
    decoder = GpuDecoder(problem.weight.type, BLOCK_K, row_scaled=False, scales_first=False)
    x = {"x": made["values"], "block_scales": made["block_scales"]}
    return Operands((preparation,), x, replace(gemm, k=length), mma, decoder)
