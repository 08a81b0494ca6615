"""Quantizers of activations, each of which may first apply a gated activation or a norm."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from kernmill.compiler.specs.rows import ACTIVATIONS, check_choice, gated_activation, rms_norm
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import FP8_MAX

_FP8 = torch.float8_e4m3fn


def source_of(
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


def inverse(scale: Tensor) -> Tensor:
    return torch.where(scale >= 2.0**-126, 1 / scale, 0)


def codes_of(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == _FP8:
        return scaled.clamp(-FP8_MAX, FP8_MAX).to(dtype)
    return (scaled.clamp(-128, 127).round() + 128 * (dtype == torch.uint8)).to(dtype)


def group_max(y: Tensor, group: int) -> Tensor:
    """The largest number of each group of columns."""
    padded = functional.pad(y, (0, -y.shape[-1] % group), value=-torch.inf)
    return padded.unflatten(-1, (-1, group)).amax(-1)


def spread(scales: Tensor, group: int, y: Tensor) -> Tensor:
    return scales.repeat_interleave(group, -1)[..., : y.shape[-1]]


def symmetric(y: Tensor, group: int, scales: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    if power_of_two:
        scales = scales.clamp(min=1e-10).double().log2().ceil().exp2().float()
    wide = spread(scales, group, y)
    return torch.where(wide >= 2.0**-126, y / wide, 0), scales


def asymmetric(y: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    low, high = -group_max(-y, group), group_max(y, group)
    scales = torch.maximum(high - low, torch.maximum(high, -low) * 2.0**-13) / 255
    zeros = (-128 - torch.where(scales >= 2.0**-126, low / scales, 0)).round()
    scaled = (y * spread(inverse(scales), group, y)).round() + spread(zeros, group, y)
    return scaled, scales, zeros.int()


def to_nvfp4(y: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    scales = codes_of(global_scale * (group_max(y.abs(), 16) * (1 / 6)), _FP8)
    y = y * spread(torch.where(scales.float() > 0, global_scale / scales.float(), 0), 16, y)
    size = y.abs()
    lines = torch.stack([(2 * size).round(), size.round() + 2, (size / 2).round() + 4])
    codes = (lines.amin(0).clamp(max=7) + 8 * y.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def _absent(call: Inference, why: str, *names: str) -> None:
    for name in names:
        if (value := call.args.get(name)) is not None and value is not False:
            raise ArgumentError(f"{name}: expected {False if value is True else None} {why}")


def source_width(call: Inference, multiple: int = 1) -> int:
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


def group_count(call: Inference, width: int) -> int:
    group = call.args["group"]
    if group is not None and (type(group) is not int or group < 1):
        raise ArgumentError(f"group: expected a positive integer or None, got {group!r}")
    return -(-width // (group or width))


def _rows_rules(call: Inference) -> None:
    kinds = {"fp8": "fp8", "int8": "i8", "nvfp4": "u8"}
    check_choice(call, "format", kinds)
    name = call.args["format"]
    width = source_width(call, 16 if name == "nvfp4" else 1)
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
    call.sizes |= {"codes": width, "groups": group_count(call, width)}


@op(
    results={
        "out": "Code[..., codes]",
        "scales_out": "Scale[..., groups]",
        "zeros": "i32[..., groups]",
    },
    result_flags={"zeros": "zero_point"},
    rules=_rows_rules,
)
def quantize_rows(
    x: Annotated[Tensor, "T[..., columns]"],
    format: str,
    *,
    group: int | None = None,
    power_of_two: bool = False,
    zero_point: bool = False,
    scale: Annotated[Tensor | None, "f32[1]"] = None,
    global_scale: Annotated[Tensor | None, "f32[1]"] = None,
    activation: str | None = None,
    norm_weight: Annotated[Tensor | None, "float[columns]"] = None,
    residual: Annotated[Tensor | None, "T[..., columns]", "written"] = None,
    eps: float = 1e-6,
) -> tuple[Tensor, ...]:
    """Codes of "fp8", "int8" or "nvfp4", and a scale for each row, or each `group` of its columns.

    A number is its code, less the zero point, times its scale, over `global_scale`. The scales fit
    the numbers unless `scale` is given. With `activation`, x first goes through `gated_activation`;
    with `norm_weight`, through `rms_norm`.
    """
    y = source_of(x, activation, norm_weight, residual, eps)
    if global_scale is not None:
        return to_nvfp4(y, global_scale)
    dtype, top = (_FP8, FP8_MAX) if format == "fp8" else (torch.int8, 127)
    if scale is not None:
        return codes_of(y * inverse(scale), dtype), scale.expand(*y.shape[:-1], 1)
    group = group or y.shape[-1]
    if zero_point:
        scaled, *terms = asymmetric(y, group)
    else:
        scaled, *terms = symmetric(y, group, group_max(y.abs(), group) / top, power_of_two)
    return codes_of(scaled, dtype), *terms
