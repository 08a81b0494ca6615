"""The private ops behind engines' matrix products."""

from collections.abc import Sequence
from typing import Any

import torch

from kernmill._conformance import packers
from kernmill._conformance.cases.common import BF16, E4M3, F16, F32, Calls, case, randn
from kernmill._conformance.measure import IDENTICAL
from kernmill._conformance.random_weights import random_weight
from kernmill.runtime.dtypes import WeightType, short_name
from kernmill.runtime.weight import describe
from kernmill.runtime.weights import layouts


def _fp4_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    weight = random_weight((n, k), "nvfp4")
    for rows in (1, 130, 0):
        yield {
            "x": torch.randint(256, (rows, k // 2), dtype=torch.uint8),
            "x_scale": torch.randint(127, (-(-rows // 128), 512 * -(-k // 64)), dtype=torch.uint8),
            "weight": weight,
            "alpha": torch.tensor([1e-3 if rows > 1 else -1e-3]),
            "out_dtype": short_name(dtype),
        }


def _row_scaled_linear(dtype: torch.dtype, n: int, k: int) -> Calls:
    weight = random_weight((n, k), f"sparse_{short_name(dtype)}")
    for rows in (3, 70, 0):
        scaled = {"x": randn(dtype, rows, k), "x_scale": torch.rand(rows, 1) + 0.5}
        yield scaled | {"weight": weight, "bias": randn(dtype, n), "out_dtype": short_name(dtype)}


def _sigmoid_gate(dtype: torch.dtype, k: int, n: int) -> Calls:
    layer = {"weight": randn(dtype, 1, k, scale=k**-0.5), "bias": randn(F32, 1)}
    for rows in (5, 0):
        yield {"x": randn(dtype, rows, k), "values": randn(dtype, rows, n)} | layer


def _dequantize_awq(dtype: torch.dtype, n: int, k: int, group: int) -> Calls:
    yield packers.awq(n, k, group, dtype)[0]


def _dequantize_gguf(dtype: torch.dtype, name: str) -> Calls:
    data = packers.ggml(name, 5, 512)[0]
    for rows in (5, 0):
        yield {"data": data[:rows], "type": name, "out_dtype": short_name(dtype)}


def _dequantize_by_index(dtype: torch.dtype, n: int, k: int, bits: int) -> Calls:
    stored = packers.gptq(n, k, torch.randperm(k) % 3, bits)[0]
    tensors = dict(zip(("codes", "zeros", "scales", "g_idx"), stored.values(), strict=True))
    yield tensors | {"source": "gptq", "bits": bits, "offset": 1, "out_dtype": short_name(dtype)}


def _repack(dtype: torch.dtype, n: int, k: int, layout: str) -> Calls:
    kind = WeightType("int4", (3, n, k))
    shape: Any = layouts.buffer_types(kind, layout)["codes"].shape
    for ids in ([[2, -1], [0, 2]], []):
        yield {
            "data": packers.words(torch.randint(16, (3, k, n)), 4),
            "packed": torch.zeros(shape, dtype=torch.uint8).view(torch.int32),
            "weight": describe(kind, layout),
            "part": "codes",
            "source": "awq",
            "ids": torch.tensor(ids, dtype=torch.int32).view(-1, 2),
        }


def _byte_gemv(dtype: torch.dtype, n: int, k: int, in_blocks: bool = False) -> Calls:
    def codes(*shape: int) -> torch.Tensor:
        return randn(E4M3, *shape) if in_blocks else torch.randint(-128, 128, shape).char()

    blocks, groups = (-(-n // 128), -(-k // 128)) if in_blocks else (n, 1)
    layer = {"weight": codes(n, k), "scales": torch.rand(blocks, groups, 1), "bias": randn(F32, n)}
    for rows in (3, 0):
        scaled = {"x": codes(rows, k), "x_scale": torch.rand(rows, groups, 1) / 100}
        if not in_blocks:
            scaled["x_zero"] = torch.randint(-9, 9, (rows, 1)).int()
            scaled["sums"] = layer["weight"].sum(1).int()
        yield scaled | layer | {"out_dtype": short_name(dtype)}


def _gguf_gemv(dtype: torch.dtype, name: str, n: int, k: int) -> Calls:
    data = packers.ggml(name, 3, n, k)[0]
    for rows in (3, 0):
        ids = torch.tensor([[2, 0], [-1, 1], [1, 2]])[:rows]
        yield {"x": randn(dtype, rows, k), "data": data, "ids": ids, "type": name}


def _int4_gemv(dtype: torch.dtype, n: int, k: int, group: int) -> Calls:
    stored = packers.awq(n, k, group, dtype)[0]
    layer = {"codes": stored["qweight"], "zeros": stored["qzeros"], "scales": stored["scales"]}
    for rows in (3, 0):
        yield {"x": randn(dtype, rows, k), "bias": randn(dtype, n)} | layer


def _scaled_linear(
    dtype: torch.dtype, n: int, k: int, encoding: str, zero: bool = False,
    rows: Sequence[int] = (1, 13, 150, 0),
) -> Calls:  # fmt: skip
    matrix = random_weight((n, k), encoding, inputs="asymmetric" if zero else None)
    groups = -(-k // (matrix.group or k))
    for count in rows:
        x = randn(F32, count, k, scale=30).clamp(-128, 127)
        yield {
            "x": x.to(E4M3 if matrix.format == "fp8" else torch.int8),
            "x_scale": (torch.rand(groups, count).T[..., None] + 0.5) / 30,
            "weight": matrix,
            "bias": randn(dtype, n),
            "x_zero": torch.randint(-128, 128, (count, 1), dtype=torch.int32) if zero else None,
            "out_dtype": short_name(dtype),
        }


CASES = [
    case(_dequantize_by_index, F16, 32, 96, 3, strided=True),
    case(_repack, F32, 40, 1100, "mma16.v1", strided=True, bound=IDENTICAL),
    case(_byte_gemv, F16, 42, 1100, strided=True),
    case(_byte_gemv, BF16, 130, 264, in_blocks=True),
    case(_gguf_gemv, BF16, "Q4_K", 10, 2304, strided=True),
    case(_int4_gemv, F16, 40, 96, 24, strided=True),
    case(_fp4_linear, F16, 40, 160),
    case(_row_scaled_linear, BF16, 40, 160),
    case(_sigmoid_gate, BF16, 100, 300, strided=True),
    case(_dequantize_awq, F16, 40, 96, 32, strided=True),
    case(_dequantize_gguf, F32, "Q5_K", strided=True, bound=IDENTICAL),
    case(_scaled_linear, F16, 40, 200, "w8", zero=True),
    case(_scaled_linear, BF16, 136, 330, "block_fp8"),
]
