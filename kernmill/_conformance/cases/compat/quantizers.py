"""The quantizers that write into engines' tensors."""

from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Calls
from kernmill._conformance.cases.quantizers import activations, quantizer_case


def _quantize_static(
    dtype: torch.dtype, columns: int, groups: int, codes: torch.dtype, **options: Any
) -> Calls:
    for x in activations(dtype, columns, [(2,), (6,)]):
        scale = (torch.rand(2, groups) + 0.1) / 40
        yield {"x": x, "out": torch.zeros(x.shape, dtype=codes), "scale": scale} | options


def _quantize_dynamic(dtype: torch.dtype, columns: int, group: int) -> Calls:
    """As experts have it: gated, with some rows idle, and packed scales that lie by columns."""
    for x in activations(dtype, 2 * columns, [(3, 5), (3, 0)]):
        out = torch.ones(*x.shape[:2], columns, dtype=torch.int8)
        scales = torch.ones(3, -(-columns // group // 4), x.shape[1], dtype=torch.int32).mT
        args = {"x": x, "out": out, "scales": scales[..., None], "counts": torch.tensor([5, 0, 3])}
        yield args | {"group": group, "power_of_two": True, "activation": "gelu_tanh", "top": 127.0}


def _quantize_tensor(dtype: torch.dtype, columns: int) -> Calls:
    for x in activations(dtype, columns, [(1,), (21,), (0,)]):
        yield {"x": x, "out": torch.zeros(x.shape, dtype=torch.int8), "scale": torch.ones(1)}


def _quantize_swizzled(dtype: torch.dtype, columns: int, experts: bool = False) -> Calls:
    for x in activations(dtype, columns, [(3,), (131,), (0,)]):
        out = torch.ones(len(x), columns // 2, dtype=torch.uint8)
        scales = torch.ones(3 * 512 * -(-columns // 64), dtype=torch.uint8)
        args = {"x": x, "out": out, "scales": scales, "global_scale": torch.tensor([97.1])}
        if experts:
            args["global_scale"] = torch.tensor([97.1, 3.3, 55.7])
            args["starts"] = torch.tensor([0, 1, 1, len(x) - 1]).clamp(0, max(len(x) - 1, 0)).int()
            args["scale_starts"] = torch.tensor([0, 128, 128, 384]).int()
        yield args


CASES = [
    quantizer_case(
        _quantize_static, F16, 60, 20, torch.int8, zero=torch.tensor([-7]).int(), strided=True
    ),
    quantizer_case(_quantize_dynamic, F32, 160, 32),
    quantizer_case(_quantize_tensor, F32, 200),
    quantizer_case(_quantize_swizzled, BF16, 80, strided=True),
    quantizer_case(_quantize_swizzled, F16, 320, experts=True),
]
