"""How the tensor cores take NVFP4 and MXFP4 when the activations are rounded to them too."""

from kernmill.targets import Target
from kernmill.templates.gemm import gpu_operands, prologue
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Activations
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import round_up

MODES = ("nvfp4", "mxfp4")


def applies(problem: Problem, target: Target) -> bool:
    return problem.act_quant in MODES and "fp4_mma" in target.instructions


def activations(problem: Problem) -> Activations:
    """The kernels see x as bytes, which their K counts: see mma/fp4.h.j2."""
    rows, length = problem.out.rows, round_up(problem.k, 2 * BLOCK_K) // 2
    made = {
        "values": temporary("u8", rows, length),
        "block_scales": temporary("u8", length // BLOCK_K, rows, 8),
        "terms": temporary("f32", rows, 2),
    }
    preparation = prologue.arranging(problem, made)
    constants = problem.constants(BLOCK_K) | {
        "k": length,
        "columns": problem.k,
        "block": preparation.constants["block"],
        "element": "bf16",
        "is_gathered": True,
        "per_group": gpu_operands.per_group(problem),
        "row_scaled": False,
    }
    return Activations((preparation,), {"x": made.pop("values"), **made}, constants)
