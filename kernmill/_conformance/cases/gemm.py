"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import torch

from kernmill._conformance.cases.common import (
    BF16,
    F16,
    F32,
    FP8,
    INT4,
    INT8,
    Calls,
    Shape,
    case,
    randn,
    weight,
)
from kernmill._conformance.random_weights import random_weight


def linear(
    dtype: torch.dtype, n: int, k: int, kind: Any = None, bias: bool = False,
    rows: Sequence[int | Shape] = (1, 3, 8, 13, 70, 0), **options: Any,
) -> Calls:  # fmt: skip
    matrix = random_weight((n, k), kind) if isinstance(kind, str) else weight(dtype, (n, k), kind)
    for count in rows:
        x = randn(dtype, *(count if isinstance(count, tuple) else [count]), k)
        yield {"x": x, "weight": matrix} | ({"bias": randn(dtype, n)} if bias else {}) | options


FEW_AND_MANY = (1, 13, 150)
EVERY_FORM = (2, 13, 30, 100, 150, 300, 530)  # Rows, for the GPU's tile shapes.
CASES = [
    case(linear, F32, 70, 300, bias=True, portable=True),
    case(linear, F16, 136, 576, portable=True),
    case(linear, BF16, 8, 1096, bias=True),
    case(linear, BF16, 35, 77, bias=True, rows=((1, 2), (3, 4), (5, 21)), strided=True),
    case(linear, F32, 50, 576, INT4, portable=True),
    case(linear, F32, 17, 10944, INT8, rows=(1, 9)),
    case(linear, F32, 33, 200, ("int8", 32, False), bias=True),
    case(linear, BF16, 144, 2304, INT4, rows=(1, 13, 40)),
    case(linear, F16, 8, 192, ("int4", 64, False), bias=True, strided=True),
    case(linear, BF16, 40, 210, ("int4", 32, False)),
    case(linear, BF16, 40, 333, ("int8", None, False)),
    case(linear, F16, 40, 320, ("int8", 128, True)),
    case(linear, BF16, 20, 101, ("int4", 24, False), bias=True),
    case(linear, BF16, 72, 576, INT4, act_quant="int8", portable=True),
    case(linear, F16, 24, 210, ("int4", 32, False), act_quant="int8", bias=True, strided=True),
    case(linear, BF16, 40, 333, INT8, act_quant="int8", portable=True),
    case(linear, F16, 24, 256, ("int8", 64, False), act_quant="int8"),
    case(linear, F32, 20, 101, ("int8", 20, True), act_quant="int8"),
    case(linear, BF16, 200, 136, bias=True, rows=EVERY_FORM),
    case(linear, BF16, 20, 5000, bias=True, rows=(40,), strided=True),
    case(linear, F16, 72, 4200, ("int4", 96, False), bias=True, rows=(70,)),
    case(linear, BF16, 20, 9000, ("int8", None, False), act_quant="int8", bias=True, rows=(40,)),
    case(linear, F16, 70, 64, rows=((2, 1), (5, 21)), strided=True),
    case(linear, BF16, 150, 448, ("int4", 96, False), rows=EVERY_FORM),
    case(linear, F16, 136, 200, ("int8", None, False), act_quant="int8", rows=EVERY_FORM),
    case(linear, BF16, 24, 192, ("int4", None, True), act_quant="int8"),
    case(linear, BF16, 40, 333, FP8, bias=True, portable=True),
    case(linear, F16, 40, 256, ("fp8", 128, True)),
    case(linear, F32, 20, 100, ("fp8", 32, True), act_quant="fp8"),
    case(linear, BF16, 136, 330, FP8, act_quant="fp8", bias=True, rows=EVERY_FORM, portable=True),
    case(linear, F16, 24, 256, ("fp8", 128, True), act_quant="fp8", strided=True),
    case(linear, BF16, 24, 200, "act_order", strided=True, rows=FEW_AND_MANY),
    case(linear, F32, 20, 200, "gptq8", rows=FEW_AND_MANY),
    case(linear, F32, 20, 512, "q5_k", rows=FEW_AND_MANY),
    case(linear, F32, 20, 101, "sparse_int8", rows=FEW_AND_MANY),
    case(linear, F32, 20, 101, "nvfp4", bias=True, rows=FEW_AND_MANY),
]
