"""The making of quantized weights, and their rows as floats."""

from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Calls, case, randn
from kernmill._conformance.random_weights import random_weight
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import describe
from kernmill.runtime.weights import layouts


def _quantize_weight(dtype: torch.dtype, format: str, **fields: Any) -> Calls:
    for rows, k in (3, 2120), (1, 8):
        kind, x = WeightType(format, (rows, k), **fields), randn(dtype, rows, k // 8, 8)
        x[1:2, :8] = 0
        types: dict[str, Any] = layouts.buffer_types(kind, layouts.PLAIN)
        parts = {n: torch.ones(t.shape[1:], dtype=torch_dtype(t.dtype)) for n, t in types.items()}
        parts |= {n: parts[n].view(rows, k // 8, -1) for n in ("codes", "high") if n in parts}
        any_shape = WeightType(format, (1, 8), **fields)
        yield {"x": x, "kind": describe(any_shape, layouts.PLAIN), **parts}


def _lay_out(dtype: torch.dtype, layout: str, part: str) -> Calls:
    for shape in (2, 35, 200), (1, 16, 64):
        kind = WeightType("int4", shape, 32)
        tiled: Any = layouts.buffer_types(kind, layout)[part]
        tiling, bits = layouts.tiling(kind, layout, part), kind.parts[part].bits
        length = -(-kind.entries(kind.parts[part]) * bits // 8)
        yield {
            "plain": torch.randint(256, (*shape[:2], length), dtype=torch.uint8),
            "tiled": torch.ones(*tiled.shape[:3], tiling.depth * bits // 2, dtype=torch.int32),
            "tiling": str(tiling),
            "bits": bits,
        }


def _decode_rows(dtype: torch.dtype, encoding: str) -> Calls:
    weight = random_weight((21, 300), encoding)
    for ids in [20, -1, 3, 3], []:
        values = randn(dtype, len(ids), 300)
        yield {"weight": weight, "ids": torch.tensor(ids, dtype=torch.int64), "values": values}


CASES = [
    case(_quantize_weight, BF16, "int3", group=32, symmetric=False),
    case(_quantize_weight, F32, "fp8"),
    case(_quantize_weight, F16, "nvfp4"),
    case(_lay_out, BF16, "mma16.v1", "codes"),
    case(_lay_out, BF16, "panel16.v1", "scales"),
    case(_decode_rows, BF16, "q6_k"),
    case(_decode_rows, F32, "nvfp4"),
]
