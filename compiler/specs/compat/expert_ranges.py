"""Products over rows that are sorted already, with a range of them for each expert."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.compat.fp4 import fp4_values, unswizzled
from kernmill.compiler.specs.gemm import dense
from kernmill.compiler.specs.moe import check_expert_count
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import WeightType


def _ranges(starts: Tensor, counts: Tensor) -> Iterator[slice]:
    return map(slice, starts.tolist(), (starts + counts.clamp(min=0)).tolist())


def _ranged_rules(call: Inference) -> None:
    check_expert_count(call, "weight")
    x, weight = call.args["x"], call.args["weight"]
    if (x.dtype == "fp8") != (call.args["x_scale"] is not None):
        raise ArgumentError(f"x_scale: expected one for fp8 and only then, and x is {x}")
    if x.dtype == "fp8" and not (isinstance(weight, WeightType) and weight.format == "fp8"):
        raise ArgumentError(f"weight: expected an fp8 Weight for {x}, got {weight}")


@op(dynamic=("rows",), rules=_ranged_rules, heavy=True)
def _ranged_linear(
    y: Annotated[Tensor, "T[rows, n]", "written"],
    x: Annotated[Tensor, "T|fp8[rows, k]"],
    weight: Annotated[Tensor, "T[experts, n, k]", "pinned", "quantizable"],
    starts: Annotated[Tensor, "index[experts]"],
    sizes: Annotated[Tensor, "i32[experts, 3]"],
    x_scale: Annotated[Tensor | None, "f32[rows, 1]"] = None,
) -> None:
    """`linear` of a range of rows for each expert. Its sizes are (rows, n, k) or (n, rows, k)."""
    counts = sizes[:, :2].sum(1) - y.shape[1]
    for expert, rows in enumerate(_ranges(starts, counts)):
        scaled = x[rows].float() * (1 if x_scale is None else x_scale[rows])
        y[rows] = scaled @ dense(weight)[expert].float().T


def _fp4_rules(call: Inference) -> None:
    k, columns = 2 * call.sizes["pairs"], call.sizes["columns"]
    if k % 16 or columns != -(-k // 64) * 4:
        raise ArgumentError(f"scales: expected one for every 16 of {k}, in fours, got {columns}")


@op(dynamic=("rows", "scale_rows"), rules=_fp4_rules)
def _widen_ranges(
    codes: Annotated[Tensor, "u8[rows, pairs]"],
    scales: Annotated[Tensor, "u8[scale_rows, columns]"],  # The bytes of fp8.
    starts: Annotated[Tensor, "index[experts]"],
    sizes: Annotated[Tensor, "i32[experts, 3]"],
    scale_starts: Annotated[Tensor, "index[experts]"],
    x: Annotated[Tensor, "T[rows, 2*pairs]", "written"],
) -> None:
    """Each expert's rows of NVFP4 as floats, which is exact. The scales are swizzled."""
    tiles = scales[: len(scales) // 128 * 128].reshape(-1, 128 * scales.shape[1])
    plain = unswizzled(tiles.view(torch.float8_e4m3fn).float())[:, torch.arange(x.shape[1]) // 16]
    for first, rows in zip(scale_starts.tolist(), _ranges(starts, sizes[:, 0]), strict=True):
        x[rows] = fp4_values(codes[rows]) * plain[first:][: len(x[rows])]
