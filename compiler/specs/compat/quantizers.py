"""The quantizers that write into tensors which engines lay out in their own ways."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.compat.fp4 import unswizzled
from kernmill.compiler.specs.quantizers import (
    asymmetric,
    codes_of,
    group_count,
    group_max,
    inverse,
    source_of,
    source_width,
    spread,
    symmetric,
    to_nvfp4,
)
from kernmill.compiler.specs.spec import Inference, Positive, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import FP8_MAX
from kernmill.templates.symbolic import div, most


def _columns(call: Inference, name: str, size: str, expected: Any) -> None:
    call.equal(expected, call.sizes[size], f"{name}: expected {{}} {size}, got {{}}")


def _static_rules(call: Inference) -> None:
    _columns(call, "out", "codes", width := source_width(call))
    if width % call.sizes["groups"]:
        raise ArgumentError(
            f"scale: expected columns that divide {width}, got {call.args['scale']}"
        )
    rows, blocks = math.prod(call.sizes["..."]), call.sizes["blocks"]
    covered = blocks * div(rows, most(blocks, 1))
    call.equal(rows, covered, "scale: expected equal blocks that cover {} rows, got {} in them")


@op(dynamic=("blocks",), rules=_static_rules)
def _quantize_static(
    x: Annotated[Tensor, "T[..., columns]"],
    out: Annotated[Tensor, "fp8|i8[..., codes]", "written"],
    scale: Annotated[Tensor, "f32[blocks, groups]"],
    zero: Annotated[Tensor | None, "i32[1]"] = None,
    activation: str | None = None,
    norm_weight: Annotated[Tensor | None, "float[columns]"] = None,
    residual: Annotated[Tensor | None, "T[..., columns]", "written"] = None,
    eps: float = 1e-6,
    stepwise: bool = False,
) -> None:
    """With a given scale for each block. The blocks are equal, and there is at least one."""
    if stepwise and residual is not None:
        x, residual = residual.add_(x), None
    y = source_of(x, activation, norm_weight, residual, eps, stepwise).reshape(-1, out.shape[-1])
    blocks = inverse(scale).repeat_interleave(len(y) // len(scale), 0)
    y = y * spread(blocks, y.shape[1] // scale.shape[1], y)
    out.copy_(codes_of(y if zero is None else y.round() + zero, out.dtype).view(out.shape))


def _dynamic_rules(call: Inference) -> None:
    _columns(call, "out", "codes", width := source_width(call))
    groups, packed = group_count(call, width), call.args["scales"].dtype == "i32"
    _columns(call, "scales", "groups", -(-groups // 4) if packed else groups)
    if packed and not call.args["power_of_two"]:
        raise ArgumentError(f"scales: expected dtype f32, got {call.args['scales']}")
    if (counts := call.args["counts"]) is not None:
        if len(call.args["x"].shape) != 3:
            raise ArgumentError(f"x: expected 3 axes, with counts, got {call.args['x']}")
        call.equal(call.args["x"].shape[0], counts.shape[0], "counts: expected {} experts, got {}")


@op(dynamic=("experts",), rules=_dynamic_rules)
def _quantize_dynamic(
    x: Annotated[Tensor, "T[..., columns]"],
    out: Annotated[Tensor, "fp8|i8|u8[..., codes]", "written"],
    scales: Annotated[Tensor, "f32|i32[..., groups, 1]", "written"],  # So groups have any stride.
    zeros: Annotated[Tensor | None, "i32[..., groups]", "written"] = None,
    group: int | None = None,
    top: Positive = FP8_MAX,
    min_scale: float = 0.0,
    limit: Annotated[Tensor | None, "f32[1]"] = None,
    power_of_two: bool = False,
    truncate: bool = False,
    counts: Annotated[Tensor | None, "index[experts]"] = None,
    activation: str | None = None,
    norm_weight: Annotated[Tensor | None, "float[columns]"] = None,
    residual: Annotated[Tensor | None, "T[..., columns]", "written"] = None,
    eps: float = 1e-6,
    stepwise: bool = False,
) -> None:
    """A scale is max(min(the largest magnitude, `limit`) / `top`, `min_scale`).

    Scales of i32 hold four exponents each, and codes of u8 are offset by 128. With `counts`, only
    that many leading rows of each matrix are touched.
    """
    y = source_of(x, activation, norm_weight, residual, eps, stepwise)
    group = group or y.shape[-1]
    if zeros is not None:
        scaled, found, points = asymmetric(y, group)
        zeros.copy_(points)
    else:
        largest = group_max(y.abs(), group)
        found = ((largest if limit is None else largest.minimum(limit)) / top).clamp(min=min_scale)
        scaled, found = symmetric(y, group, found, power_of_two)
    if scales.dtype == torch.int32:
        exponents = functional.pad(found.view(torch.int32) >> 23, (0, -found.shape[-1] % 4))
        found = (exponents.unflatten(-1, (-1, 4)) << torch.arange(0, 32, 8)).sum(-1).int()
    rows: Any = ... if counts is None else torch.arange(x.shape[1]) < counts[:, None]
    out[rows] = codes_of(scaled.trunc() if truncate else scaled, out.dtype)[rows]
    scales[rows] = found[rows][..., None]


@op()
def _quantize_tensor(
    x: Annotated[Tensor, "T[..., columns]"],
    out: Annotated[Tensor, "fp8|i8[..., columns]", "written"],
    scale: Annotated[Tensor, "f32[1]", "written"],
) -> None:
    """With the one scale that fits all of x."""
    if x.numel():
        scale.copy_(x.float().abs().max() / (FP8_MAX if out.dtype == torch.float8_e4m3fn else 127))
        out.copy_(codes_of(x.float() * inverse(scale), out.dtype))


def _swizzled_rules(call: Inference) -> None:
    _columns(call, "out", "codes", source_width(call, 16) // 2)
    if (call.args["starts"] is None) != (call.args["scale_starts"] is None):
        raise ArgumentError("scale_starts: expected it and starts together")
    if call.args["starts"] is None:
        call.equal(1, call.sizes["experts"], "global_scale: expected {} element, got {}")


@op(dynamic=("rows", "bytes"), rules=_swizzled_rules)
def _quantize_swizzled(
    x: Annotated[Tensor, "T[rows, columns]"],
    out: Annotated[Tensor, "u8[rows, codes]", "written"],
    scales: Annotated[Tensor, "u8[bytes]", "written"],
    global_scale: Annotated[Tensor, "f32[experts]"],
    starts: Annotated[Tensor | None, "i32[experts+1]"] = None,
    scale_starts: Annotated[Tensor | None, "i32[experts+1]"] = None,
    activation: str | None = None,
    stepwise: bool = False,
) -> None:
    """To nvfp4, with the scales in tiles of 128 rows by 4 columns, padded with zeros.

    With `starts`, expert e has the rows from starts[e] up to starts[e + 1], and their scales lie
    from row scale_starts[e] on. No other row is written.
    """
    y = source_of(x, activation, stepwise=stepwise)
    bounds = [0, len(x)] if starts is None else starts.tolist()
    for expert, factor in enumerate(global_scale):
        own = slice(bounds[expert], bounds[expert + 1])
        out[own], found = to_nvfp4(y[own], factor)
        padding = 0, -found.shape[1] % 4, 0, -len(x) % 128 if starts is None else 0
        found = functional.pad(found.view(torch.uint8), padding)
        tile = 128 * found.shape[1]
        places = unswizzled(torch.arange(len(scales) // tile * tile).view(-1, tile))
        first = 0 if scale_starts is None else int(scale_starts[expert])
        scales[places[first : first + len(found)]] = found
