"""Matrix products."""

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import DTYPES, FLOATS, FORMATS, WeightType

# The weights that each act_quant suits.
_FORMATS = {
    "int8": tuple(name for name, f in FORMATS.items() if f.element.startswith(("int", "fp4"))),
    "fp8": ("fp8", "mxfp8"),
    "nvfp4": ("nvfp4",),
    "mxfp4": ("mxfp4",),
    "mxfp8": ("mxfp8", "mxfp4"),
}


def check_act_quant(call: Inference, *weights: str) -> None:
    mode = call.args["act_quant"]
    if mode is None:
        return
    if not isinstance(mode, str) or mode not in _FORMATS:
        modes = ", ".join(map(repr, _FORMATS))
        raise ArgumentError(f"act_quant: expected None or one of {modes}, got {mode!r}")
    for name in weights:
        if not isinstance(w := call.args[name], WeightType) or w.format not in _FORMATS[mode]:
            formats = " or ".join(_FORMATS[mode])
            raise UnsupportedError(
                f"{name}: expected an {formats} Weight for act_quant={mode!r}, got {w}"
            )


@op(
    types={"x": "T[..., k]", "weight": "T[n, k]", "bias": "float[n]"},
    results={"out": "T[..., n]"},
    pinned=("weight",),
    quantizable=("weight",),
    rules=lambda call: check_act_quant(call, "weight"),
    heavy=True,
)
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, act_quant: str | None = None
) -> Tensor:
    """x @ weight.T + bias, summed in f32, for a tensor or a quantized `Weight`.

    `act_quant` first rounds x to "int8" or "fp8", with a scale for each token and weight group
    unless the `Weight` brings its checkpoint's scheme, or to "nvfp4", "mxfp4" or "mxfp8".
    """
    product = x.float() @ weight.float().T
    return (product if bias is None else product + bias).to(x.dtype)


def check_out_dtype(call: Inference) -> None:
    """It is what the type "O" stands for."""
    if (dtype := call.args["out_dtype"]) not in FLOATS:
        raise ArgumentError(f"out_dtype: expected one of {', '.join(FLOATS)}, got {dtype!r}")
    call.dtypes["O"] = dtype


def narrowed(values: Tensor, out_dtype: str) -> Tensor:
    return values.to(getattr(torch, DTYPES[out_dtype].long_name))


def _scaled_rules(call: Inference) -> None:
    x, weight = call.args["x"], call.args["weight"]
    check_out_dtype(call)
    formats = ("fp8",) if x.dtype == "fp8" else _FORMATS["int8"]
    if not isinstance(weight, WeightType) or weight.format not in formats or weight.permuted:
        raise ArgumentError(f"weight: expected a Weight that suits {x}, got {weight}")
    if call.sizes["groups"] not in (1, groups := -(-weight.shape[-1] // weight.act_group)):
        raise ArgumentError(f"x_scale: expected 1 or {groups} groups, got {call.sizes['groups']}")
    if call.args["x_zero"] is not None and not weight.asymmetric_inputs:
        raise ArgumentError(f"x_zero: expected None, since {weight} has no sums of its rows")


@op(
    types={
        "x": "i8|u8|fp8[rows, k]",
        "x_scale": "f32[rows, groups, 1]",  # The last axis lets the others have any strides.
        "weight": "T[n, k]",
        "bias": "float[n]",
        "x_zero": "i32[rows, 1]",
    },
    results={"out": "O[rows, n]"},
    dynamic=("rows",),
    pinned=("weight",),
    quantizable=("weight",),
    rules=_scaled_rules,
    heavy=True,
)
def _scaled_linear(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    x_zero: Tensor | None = None,
    *,
    out_dtype: str = "bf16",
) -> Tensor:
    """`linear` of activations that are quantized already. Unsigned ones are offset by 128."""
    steps = x.float() - 128 * (x.dtype == torch.uint8) - (0 if x_zero is None else x_zero)
    group = 1 << (-(-x.shape[1] // x_scale.shape[1]) - 1).bit_length()  # A power of two.
    product = (steps * x_scale[:, torch.arange(x.shape[1]) // group, 0]) @ weight.float().T
    return narrowed(product if bias is None else product + bias, out_dtype)
