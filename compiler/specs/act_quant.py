"""What `act_quant` does to activations before they meet a quantized weight.

Scales and quotients are f32 whatever the dtype of x, since they decide which code a number gets.
"""

import torch
from torch import Tensor

from kernmill.compiler.specs.quantizers import group_max, inverse, spread
from kernmill.runtime.dtypes import FP8_MAX, WeightType
from kernmill.runtime.weight import Weight

_TOP = {"int8": 127, "fp8": FP8_MAX}  # The largest code.


def rounded(x: Tensor, weight: Tensor, mode: str | None, experts: Tensor | None = None) -> Tensor:
    """The values that x's codes stand for. In a stack, `experts` has the matrix of each row."""
    if mode is None:
        return x.float()
    assert isinstance(weight, Weight)
    experts = torch.tensor(0) if experts is None else experts.cpu()
    own = {n: torch.tensor(each)[experts].to(x.device) for n, each in weight._extras().items()}
    columns = torch.arange(x.shape[-1], device=x.device).expand(*experts.shape, -1)
    x = torch.nn.functional.pad(x.float(), (0, 1))  # For a permutation's gaps, which are -1.
    order = own.pop("permutation", columns).long() % x.shape[-1]
    rows = torch.broadcast_shapes(x.shape[:-1], order.shape[:-1])
    x, order = x.expand(*rows, -1), order.expand(*rows, -1)
    y = x.gather(-1, order).to(torch.float32)  # Groups follow the order of the weight's codes.
    static = {name: number[..., None] for name, number in own.items()}
    y = _to_bytes(y, mode, weight._type, **static) if mode in _TOP else _to_blocks(y, mode, static)
    return x.scatter(-1, order, y.to(x))[..., :-1]


def _to_bytes(
    x: Tensor,
    mode: str,
    kind: WeightType,
    input_scale: Tensor | None = None,
    input_zero: Tensor | int = 0,
) -> Tensor:
    scale, zero = _fitting(x, mode, kind) if input_scale is None else (input_scale, input_zero)
    steps = x * inverse(scale) + zero
    return ((_e4m3(steps) if mode == "fp8" else steps.clamp(-128, 127).round()) - zero) * scale


def _fitting(x: Tensor, mode: str, kind: WeightType) -> tuple[Tensor, Tensor | int]:
    """The scales and zero points of ranges that include zero, and leave out NaN."""
    below, above = (_largest(side.where(side > 0, 0), kind.act_group) for side in (-x, x))
    if "tensor" in (kind.inputs or "") and x.numel():
        below, above = below.max(), above.max()
    if kind.asymmetric_inputs:
        scale = (below + above) / 255
        return scale, (below / scale - 128).round().where(scale > 0, 0)
    scale = below.maximum(above) / _TOP[mode]
    return scale.double().log2().ceil().exp2().to(x) if kind.inputs == "power_of_two" else scale, 0


def _to_blocks(x: Tensor, mode: str, static: dict[str, Tensor]) -> Tensor:
    if mode == "nvfp4":
        overall = static.get("input_scale", x.abs().amax(-1, keepdim=True) / (6 * FP8_MAX))
        scale = _e4m3(_largest(x.abs(), 16) / 6 / overall).where(overall > 0, 0) * overall
    else:  # The OCP's rule: a block's largest number gets the largest exponent that a code has.
        scale = _binade(_largest(x.abs(), 32)) / (256 if mode == "mxfp8" else 4)
    return (_e4m3 if mode == "mxfp8" else _e2m1)(x / scale.where(scale > 0, 1)) * scale


def _largest(x: Tensor, group: int) -> Tensor:
    """For each number, the largest of its group."""
    return spread(group_max(x, group), group, x)


def _binade(x: Tensor) -> Tensor:
    """The power of two at or below each magnitude."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(x)


def _e2m1(x: Tensor) -> Tensor:
    step = _binade(x := x.clamp(-6, 6)).clamp(min=1) / 2
    return (x / step).round() * step
