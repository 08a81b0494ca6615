"""Matrix products."""

from typing import Annotated

from torch import Tensor

from kernmill.compiler.specs.act_quant import rounded
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.formats import FORMATS

# The weights that each act_quant suits.
_FORMATS = {
    mode: tuple(name for name, suited in FORMATS.items() if mode in suited.act_quants)
    for each in FORMATS.values()
    for mode in each.act_quants
}


def dense(weight: Tensor | Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Weight) else weight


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
        if mode == "fp8" and w.asymmetric_inputs:
            raise UnsupportedError(f"{name}: fp8 activations have no zero point, as {w} asks")


@op(results={"out": "T[..., n]"}, rules=lambda call: check_act_quant(call, "weight"), heavy=True)
def linear(
    x: Annotated[Tensor, "T[..., k]"],
    weight: Annotated[Tensor, "T[n, k]", "pinned", "quantizable"],
    bias: Annotated[Tensor | None, "float[n]"] = None,
    *,
    act_quant: str | None = None,
) -> Tensor:
    """x @ weight.T + bias, summed in f32, for a tensor or a quantized `Weight`.

    `act_quant` first rounds x to "int8" or "fp8", with a scale for each token and weight group
    unless the `Weight` brings its checkpoint's scheme, or to "nvfp4", "mxfp4" or "mxfp8".
    """
    product = rounded(x, weight, act_quant) @ dense(weight).float().T
    return (product if bias is None else product + bias).to(x.dtype)
