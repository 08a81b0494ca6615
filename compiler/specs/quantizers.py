"""Quantizers of activations, each of which may first apply a gated activation or a norm.

The private ones write into tensors that engines lay out in their own ways.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.fp4 import unswizzled
from kernmill.compiler.specs.rows import ACTIVATIONS, check_choice, gated_activation, rms_norm
from kernmill.compiler.specs.spec import Inference, Scalar, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import FP8_MAX
from kernmill.templates.symbolic import div, most

_FP8, _REAL = torch.float8_e4m3fn, Scalar("f32")
_SOURCE = {"x": "T[..., columns]", "norm_weight": "float[columns]", "residual": "T[..., columns]"}


def _source(
    x: Tensor,
    activation: str | None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    stepwise: bool = False,
) -> Tensor:
    """The numbers to quantize."""
    if activation:
        x = gated_activation.definition(x, activation, stepwise=stepwise)
    if norm_weight is not None:
        normed = rms_norm.definition(x.float(), eps=eps, residual=residual)
        x = ((normed.to(x.dtype).float() if stepwise else normed) * norm_weight).to(x.dtype)
    return x.float()


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale >= 2.0**-126, 1 / scale, 0)


def _codes(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == _FP8:
        return scaled.clamp(-FP8_MAX, FP8_MAX).to(dtype)
    return (scaled.clamp(-128, 127).round() + 128 * (dtype == torch.uint8)).to(dtype)


def _peaks(y: Tensor, group: int) -> Tensor:
    """The largest number of each group of columns."""
    padded = functional.pad(y, (0, -y.shape[-1] % group), value=-torch.inf)
    return padded.unflatten(-1, (-1, group)).amax(-1)


def _spread(scales: Tensor, group: int, y: Tensor) -> Tensor:
    return scales.repeat_interleave(group, -1)[..., : y.shape[-1]]


def _symmetric(y: Tensor, group: int, scales: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    if power_of_two:
        scales = scales.clamp(min=1e-10).double().log2().ceil().exp2().float()
    wide = _spread(scales, group, y)
    return torch.where(wide >= 2.0**-126, y / wide, 0), scales


def _asymmetric(y: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    low, high = -_peaks(-y, group), _peaks(y, group)
    scales = torch.maximum(high - low, torch.maximum(high, -low) * 2.0**-13) / 255
    zeros = (-128 - torch.where(scales >= 2.0**-126, low / scales, 0)).round()
    scaled = (y * _spread(_inverse(scales), group, y)).round() + _spread(zeros, group, y)
    return scaled, scales, zeros.int()


def _nvfp4(y: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    scales = _codes(global_scale * (_peaks(y.abs(), 16) * (1 / 6)), _FP8)
    y = y * _spread(torch.where(scales.float() > 0, global_scale / scales.float(), 0), 16, y)
    size = y.abs()
    lines = torch.stack([(2 * size).round(), size.round() + 2, (size / 2).round() + 4])
    codes = (lines.amin(0).clamp(max=7) + 8 * y.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def _absent(call: Inference, why: str, *names: str) -> None:
    for name in names:
        if (value := call.args.get(name)) is not None and value is not False:
            raise ArgumentError(f"{name}: expected {False if value is True else None} {why}")


def _width(call: Inference, multiple: int = 1) -> int:
    """Checks the source, and gives the columns that it makes."""
    gated = call.args.get("activation") is not None
    if gated:
        check_choice(call, "activation", ACTIVATIONS)
        _absent(call, "with an activation", "norm_weight")
    if call.args.get("norm_weight") is None:
        _absent(call, "without norm_weight", "residual")
    if call.sizes["columns"] % (due := multiple * (1 + gated)):
        raise ArgumentError(f"x: expected a multiple of {due} columns, got {call.args['x']}")
    return call.sizes["columns"] // (1 + gated)


def _groups(call: Inference, width: int) -> int:
    group = call.args["group"]
    if group is not None and (type(group) is not int or group < 1):
        raise ArgumentError(f"group: expected a positive integer or None, got {group!r}")
    return -(-width // (group or width))


def _columns(call: Inference, name: str, size: str, expected: Any) -> None:
    call.equal(expected, call.sizes[size], f"{name}: expected {{}} {size}, got {{}}")


def _rows_rules(call: Inference) -> None:
    kinds = {"fp8": "fp8", "int8": "i8", "nvfp4": "u8"}
    check_choice(call, "format", kinds)
    name = call.args["format"]
    width = _width(call, 16 if name == "nvfp4" else 1)
    call.dtypes |= {"Code": kinds[name], "Scale": "fp8" if name == "nvfp4" else "f32"}
    if name == "nvfp4":
        _absent(call, "for nvfp4", "group", "scale", "power_of_two", "zero_point")
        if call.args["global_scale"] is None:
            raise ArgumentError("global_scale: expected a tensor f32[1] for nvfp4, got None")
        call.sizes |= {"codes": width // 2, "groups": width // 16}
        return
    _absent(call, f"for {name}", "global_scale", *["zero_point"] * (name == "fp8"))
    if call.args["scale"] is not None:
        _absent(call, "with a given scale", "group", "power_of_two", "zero_point")
    if call.args["zero_point"]:
        _absent(call, "with a zero point", "power_of_two")
    call.sizes |= {"codes": width, "groups": _groups(call, width)}


@op(
    types=_SOURCE | {"scale": "f32[1]", "global_scale": "f32[1]"},
    results={
        "out": "Code[..., codes]",
        "scales_out": "Scale[..., groups]",
        "zeros": "i32[..., groups]",
    },
    result_flags={"zeros": "zero_point"},
    scalars={"eps": _REAL},
    writes=("residual",),
    rules=_rows_rules,
)
def quantize_rows(
    x: Tensor,
    format: str,
    *,
    group: int | None = None,
    power_of_two: bool = False,
    zero_point: bool = False,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    activation: str | None = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    """Codes of "fp8", "int8" or "nvfp4", and a scale for each row, or each `group` of its columns.

    A number is its code, less the zero point, times its scale, over `global_scale`. The scales fit
    the numbers unless `scale` is given. With `activation`, x first goes through `gated_activation`;
    with `norm_weight`, through `rms_norm`.
    """
    y = _source(x, activation, norm_weight, residual, eps)
    if global_scale is not None:
        return _nvfp4(y, global_scale)
    dtype, top = (_FP8, FP8_MAX) if format == "fp8" else (torch.int8, 127)
    if scale is not None:
        return _codes(y * _inverse(scale), dtype), scale.expand(*y.shape[:-1], 1)
    group = group or y.shape[-1]
    if zero_point:
        scaled, *terms = _asymmetric(y, group)
    else:
        scaled, *terms = _symmetric(y, group, _peaks(y.abs(), group) / top, power_of_two)
    return _codes(scaled, dtype), *terms


def _static_rules(call: Inference) -> None:
    _columns(call, "out", "codes", width := _width(call))
    if width % call.sizes["groups"]:
        raise ArgumentError(
            f"scale: expected columns that divide {width}, got {call.args['scale']}"
        )
    rows, bands = math.prod(call.sizes["..."]), call.sizes["bands"]
    covered = bands * div(rows, most(bands, 1))
    call.equal(rows, covered, "scale: expected equal bands that cover {} rows, got {} in them")


@op(
    types=_SOURCE | {"out": "fp8|i8[..., codes]", "scale": "f32[bands, groups]", "zero": "i32[1]"},
    dynamic=("bands",),
    scalars={"eps": _REAL},
    writes=("out", "residual"),
    rules=_static_rules,
)
def _quantize_static(
    x: Tensor,
    out: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    activation: str | None = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    stepwise: bool = False,
) -> None:
    """With a given scale for each block. The bands, of which there is at least one, are equal."""
    if stepwise and residual is not None:
        x, residual = residual.add_(x), None
    y = _source(x, activation, norm_weight, residual, eps, stepwise).reshape(-1, out.shape[-1])
    blocks = _inverse(scale).repeat_interleave(len(y) // len(scale), 0)
    y = y * _spread(blocks, y.shape[1] // scale.shape[1], y)
    out.copy_(_codes(y if zero is None else y.round() + zero, out.dtype).view(out.shape))


def _dynamic_rules(call: Inference) -> None:
    _columns(call, "out", "codes", width := _width(call))
    groups, packed = _groups(call, width), call.args["scales"].dtype == "i32"
    _columns(call, "scales", "groups", -(-groups // 4) if packed else groups)
    if packed and not call.args["power_of_two"]:
        raise ArgumentError(f"scales: expected dtype f32, got {call.args['scales']}")
    if (counts := call.args["counts"]) is not None:
        if len(call.args["x"].shape) != 3:
            raise ArgumentError(f"x: expected 3 axes, with counts, got {call.args['x']}")
        call.equal(call.args["x"].shape[0], counts.shape[0], "counts: expected {} experts, got {}")


@op(
    types=_SOURCE
    | {
        "out": "fp8|i8|u8[..., codes]",
        "scales": "f32|i32[..., groups, 1]",  # The last axis frees the stride of the one before.
        "zeros": "i32[..., groups]",
        "limit": "f32[1]",
        "counts": "index[experts]",
    },
    dynamic=("experts",),
    scalars={"top": Scalar("f32", positive=True), "min_scale": _REAL, "eps": _REAL},
    writes=("out", "scales", "zeros", "residual"),
    rules=_dynamic_rules,
)
def _quantize_dynamic(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group: int | None = None,
    top: float = FP8_MAX,
    min_scale: float = 0.0,
    limit: Tensor | None = None,
    power_of_two: bool = False,
    truncate: bool = False,
    counts: Tensor | None = None,
    activation: str | None = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    stepwise: bool = False,
) -> None:
    """A scale is max(min(the largest magnitude, `limit`) / `top`, `min_scale`).

    Scales of i32 hold four exponents each, and codes of u8 are offset by 128. With `counts`, only
    that many leading rows of each matrix are touched.
    """
    y = _source(x, activation, norm_weight, residual, eps, stepwise)
    group = group or y.shape[-1]
    if zeros is not None:
        scaled, found, points = _asymmetric(y, group)
        zeros.copy_(points)
    else:
        peaks = _peaks(y.abs(), group)
        found = ((peaks if limit is None else peaks.minimum(limit)) / top).clamp(min=min_scale)
        scaled, found = _symmetric(y, group, found, power_of_two)
    if scales.dtype == torch.int32:
        exponents = functional.pad(found.view(torch.int32) >> 23, (0, -found.shape[-1] % 4))
        found = (exponents.unflatten(-1, (-1, 4)) << torch.arange(0, 32, 8)).sum(-1).int()
    rows: Any = ... if counts is None else torch.arange(x.shape[1]) < counts[:, None]
    out[rows] = _codes(scaled.trunc() if truncate else scaled, out.dtype)[rows]
    scales[rows] = found[rows][..., None]


@op(
    types={"x": "T[..., columns]", "out": "fp8|i8[..., columns]", "scale": "f32[1]"},
    writes=("out", "scale"),
)
def _quantize_tensor(x: Tensor, out: Tensor, scale: Tensor) -> None:
    """With the one scale that fits all of x."""
    if x.numel():
        scale.copy_(x.float().abs().max() / (FP8_MAX if out.dtype == _FP8 else 127))
        out.copy_(_codes(x.float() * _inverse(scale), out.dtype))


def _swizzled_rules(call: Inference) -> None:
    _columns(call, "out", "codes", _width(call, 16) // 2)
    if (call.args["starts"] is None) != (call.args["scale_starts"] is None):
        raise ArgumentError("scale_starts: expected it and starts together")
    if call.args["starts"] is None:
        call.equal(1, call.sizes["experts"], "global_scale: expected {} element, got {}")


@op(
    types={
        "x": "T[rows, columns]",
        "out": "u8[rows, codes]",
        "scales": "u8[bytes]",
        "global_scale": "f32[experts]",
        "starts": "i32[experts+1]",
        "scale_starts": "i32[experts+1]",
    },
    dynamic=("rows", "bytes"),
    writes=("out", "scales"),
    rules=_swizzled_rules,
)
def _quantize_swizzled(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    starts: Tensor | None = None,
    scale_starts: Tensor | None = None,
    activation: str | None = None,
    stepwise: bool = False,
) -> None:
    """To nvfp4, with the scales in tiles of 128 rows by 4 columns, padded with zeros.

    With `starts`, expert e has the rows from starts[e] up to starts[e + 1], and their scales lie
    from row scale_starts[e] on. No other row is written.
    """
    y = _source(x, activation, stepwise=stepwise)
    bounds = [0, len(x)] if starts is None else starts.tolist()
    for expert, factor in enumerate(global_scale):
        own = slice(bounds[expert], bounds[expert + 1])
        out[own], found = _nvfp4(y[own], factor)
        padding = 0, -found.shape[1] % 4, 0, -len(x) % 128 if starts is None else 0
        found = functional.pad(found.view(torch.uint8), padding)
        tile = 128 * found.shape[1]
        places = unswizzled(torch.arange(len(scales) // tile * tile).view(-1, tile))
        first = 0 if scale_starts is None else int(scale_starts[expert])
        scales[places[first : first + len(found)]] = found
