"""Quantizers. Each has a row of zeros, and an op's first takes no fp8, which opcheck cannot."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, Shape, case, randn
from kernmill._conformance.measure import NEIGHBOURS


def _activations(
    dtype: torch.dtype, columns: int, leading: Sequence[Shape]
) -> Iterator[torch.Tensor]:
    for shape in leading:
        x = randn(dtype, *shape, columns, scale=3)
        x[..., 2:3, :] = 0
        yield x


def _norm(x: torch.Tensor) -> Args:
    return {"norm_weight": randn(x.dtype, x.shape[-1]), "residual": torch.randn_like(x), "eps": 0.5}


def quantize_rows(
    dtype: torch.dtype, columns: int, format: str, normed: bool = False, **options: Any
) -> Calls:
    for x in _activations(dtype, columns, [(1,), (11,), (0,)]):
        tensors = {n: torch.tensor([v]) for n, v in options.items() if n.endswith("scale")}
        yield {"x": x, "format": format} | options | tensors | (_norm(x) if normed else {})


def _quantize_static(
    dtype: torch.dtype, columns: int, groups: int, codes: torch.dtype, **options: Any
) -> Calls:
    for x in _activations(dtype, columns, [(2,), (6,)]):
        scale = (torch.rand(2, groups) + 0.1) / 40
        yield {"x": x, "out": torch.zeros(x.shape, dtype=codes), "scale": scale} | options


def _quantize_dynamic(dtype: torch.dtype, columns: int, group: int) -> Calls:
    """As experts have it: gated, with some rows idle, and packed scales that lie by columns."""
    for x in _activations(dtype, 2 * columns, [(3, 5), (3, 0)]):
        out = torch.ones(*x.shape[:2], columns, dtype=torch.int8)
        scales = torch.ones(3, -(-columns // group // 4), x.shape[1], dtype=torch.int32).mT
        args = {"x": x, "out": out, "scales": scales[..., None], "counts": torch.tensor([5, 0, 3])}
        yield args | {"group": group, "power_of_two": True, "activation": "gelu_tanh", "top": 127.0}


def _quantize_tensor(dtype: torch.dtype, columns: int) -> Calls:
    for x in _activations(dtype, columns, [(1,), (21,), (0,)]):
        yield {"x": x, "out": torch.zeros(x.shape, dtype=torch.int8), "scale": torch.ones(1)}


def _quantize_swizzled(dtype: torch.dtype, columns: int, experts: bool = False) -> Calls:
    for x in _activations(dtype, columns, [(3,), (131,), (0,)]):
        out = torch.ones(len(x), columns // 2, dtype=torch.uint8)
        scales = torch.ones(3 * 512 * -(-columns // 64), dtype=torch.uint8)
        args = {"x": x, "out": out, "scales": scales, "global_scale": torch.tensor([97.1])}
        if experts:
            args["global_scale"] = torch.tensor([97.1, 3.3, 55.7])
            args["starts"] = torch.tensor([0, 1, 1, len(x) - 1]).clamp(0, max(len(x) - 1, 0)).int()
            args["scale_starts"] = torch.tensor([0, 128, 128, 384]).int()
        yield args


_case = partial(case, bound=NEIGHBOURS)
CASES = [
    _case(quantize_rows, F16, 111, "fp8", strided=True, portable=True),
    _case(quantize_rows, F32, 1160, "int8", normed=True, group=64, portable=True),
    _case(quantize_rows, F32, 150, "int8", group=50, zero_point=True, strided=True),
    _case(quantize_rows, F32, 4192, "nvfp4", global_scale=41.3, activation="silu"),
    _case(quantize_rows, BF16, 64, "fp8", scale=0.0123),
    _case(_quantize_static, F16, 60, 20, torch.int8, zero=torch.tensor([-7]).int(), strided=True),
    _case(_quantize_dynamic, F32, 160, 32),
    _case(_quantize_tensor, F32, 200),
    _case(_quantize_swizzled, BF16, 80, strided=True),
    _case(_quantize_swizzled, F16, 320, experts=True),
]
