"""A product for each encoding, and each kind of activation, that the other families leave out."""

from typing import Any

import torch

from kernmill._conformance.cases import gemm
from kernmill._conformance.cases.common import BF16, F16, Case, case
from kernmill.runtime.weights.formats import FORMATS


def _product(dtype: torch.dtype, k: int, encoding: str, **options: Any) -> Case:
    return case(gemm.linear, dtype, 40, k, encoding, rows=(1, 13, 70), **options)


CASES = [
    _product(BF16, 448, "int2"),
    _product(BF16, 200, "int2_fine"),
    _product(F16, 200, "int3"),
    _product(BF16, 330, "awq"),
    _product(F16, 224, "q4_0", act_quant="int8"),
    _product(BF16, 224, "q8_0"),
    _product(BF16, 512, "q3_k"),
    _product(BF16, 512, "q4_k"),
    _product(F16, 512, "q6_k"),
    _product(BF16, 208, "nvfp4", act_quant="nvfp4"),
    _product(F16, 224, "mxfp4", act_quant="mxfp4"),
    _product(BF16, 224, "mxfp8", act_quant="mxfp8"),
    _product(BF16, 200, "sparse_bf16"),
    _product(F16, 200, "sparse_f16"),
    _product(F16, 200, "sparse_fp8", act_quant="fp8"),
    _product(BF16, 200, "act_order_shard"),
    _product(F16, 330, "w4a8", act_quant="fp8"),
    _product(BF16, 320, "q4_1"),
    _product(F16, 320, "q5_1", act_quant="int8"),
    _product(F16, 512, "iq2"),
    _product(BF16, 512, "iq3_xxs", act_quant="int8"),
    _product(BF16, 512, "iq3_s"),
    _product(F16, 320, "bnb_fp4"),
]
# A format that has no case by name gets one for floats, and one for each kind of rounded x.
_NAMED = {arg for each in (*CASES, *gemm.CASES) for arg in each.args if isinstance(arg, str)}
for _name, _spec in FORMATS.items():
    if _spec.group and _name not in _NAMED:
        CASES.append(_product(BF16, 320, _name))
        CASES += (_product(F16, 320, _name, act_quant=mode) for mode in _spec.act_quants)
