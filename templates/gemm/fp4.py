"""How the tensor cores take NVFP4 and MXFP4 when the activations are rounded to them too."""

from kernmill.targets import Target
from kernmill.templates.gemm import gpu_operands, inputs
from kernmill.templates.gemm.gpu_operands import STEP, Activations
from kernmill.templates.gemm.product import Product
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import round_up

MODES = ("nvfp4", "mxfp4")


def applies(product: Product, target: Target) -> bool:
    return product.act_quant in MODES and "fp4_mma" in target.instructions


def activations(product: Product) -> Activations:
    """The skeletons see x as bytes, which their K counts: see mma_fp4.h.j2."""
    rows, length = product.out.rows, round_up(product.k, 2 * STEP) // 2
    made = {
        "values": temporary("u8", rows, length),
        "block_scales": temporary("u8", length // STEP, rows, 8),
        "terms": temporary("f32", rows, 2),
    }
    preparation = inputs.arranging(product, made)
    constants = product.constants(STEP) | {
        "k": length,
        "columns": product.k,
        "block": preparation.constants["block"],
        "element": "bf16",
        "is_gathered": True,
        "per_group": gpu_operands.per_group(product),
        "row_scaled": False,
    }
    return Activations((preparation,), {"x": made.pop("values"), **made}, constants)
