"""The private ops behind engines' matrix products."""

import torch

from kernmill._conformance import packers
from kernmill._conformance.cases.common import BF16, F16, F32, Calls, case, randn
from kernmill._conformance.measure import IDENTICAL
from kernmill._conformance.random_weights import random_weight

_NAMES = {F32: "f32", F16: "f16", BF16: "bf16"}


def _fp4_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    weight = random_weight((n, k), "nvfp4")
    for rows in (1, 130, 0):
        yield {
            "x": torch.randint(256, (rows, k // 2), dtype=torch.uint8),
            "x_scale": torch.randint(127, (-(-rows // 128), 512 * -(-k // 64)), dtype=torch.uint8),
            "weight": weight,
            "alpha": torch.tensor([1e-3 if rows > 1 else -1e-3]),
            "out_dtype": _NAMES[dtype],
        }


def _row_scaled_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    weight = random_weight((n, k), f"sparse_{_NAMES[dtype]}")
    for rows in (3, 70, 0):
        scaled = {"x": randn(dtype, rows, k), "x_scale": torch.rand(rows, 1) + 0.5}
        yield scaled | {"weight": weight, "bias": randn(dtype, n), "out_dtype": _NAMES[dtype]}


def _sigmoid_gate(dtype: torch.dtype, k: int, n: int) -> Calls:
    layer = {"weight": randn(dtype, 1, k, scale=k**-0.5), "bias": randn(F32, 1)}
    for rows in (5, 0):
        yield {"x": randn(dtype, rows, k), "values": randn(dtype, rows, n)} | layer


def _dequantize_awq(dtype: torch.dtype, n: int, k: int, group: int) -> Calls:
    yield packers.awq(n, k, group, dtype)[0]


def _dequantize_gguf(dtype: torch.dtype, name: str) -> Calls:
    data = packers.ggml(name, 5, 512)[0]
    for rows in (5, 0):
        yield {"data": data[:rows], "type": name, "out_dtype": _NAMES[dtype]}


CASES = [
    case(_fp4_linear, F16, 40, 160),
    case(_row_scaled_linear, BF16, 40, 160),
    case(_sigmoid_gate, BF16, 100, 300, strided=True),
    case(_dequantize_awq, F16, 40, 96, 32, strided=True),
    case(_dequantize_gguf, F32, "Q5_K", strided=True, bound=IDENTICAL),
]
