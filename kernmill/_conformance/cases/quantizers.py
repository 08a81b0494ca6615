"""Quantizers. Each has a row of zeros, and an op's first takes no fp8, which opcheck cannot."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, Shape, case, randn
from kernmill._conformance.measure import NEIGHBOURS


def activations(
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
    for x in activations(dtype, columns, [(1,), (11,), (0,)]):
        tensors = {n: torch.tensor([v]) for n, v in options.items() if n.endswith("scale")}
        yield {"x": x, "format": format} | options | tensors | (_norm(x) if normed else {})


quantizer_case = partial(case, bound=NEIGHBOURS)
CASES = [
    quantizer_case(quantize_rows, F16, 111, "fp8", strided=True, portable=True),
    quantizer_case(quantize_rows, F32, 1160, "int8", normed=True, group=64, portable=True),
    quantizer_case(quantize_rows, F32, 150, "int8", group=50, zero_point=True, strided=True),
    quantizer_case(quantize_rows, F32, 4192, "nvfp4", global_scale=41.3, activation="silu"),
    quantizer_case(quantize_rows, BF16, 64, "fp8", scale=0.0123),
]
