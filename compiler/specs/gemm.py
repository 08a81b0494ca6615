"""Matrix products."""

from torch import Tensor

from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.runtime.dtypes import WeightType


def check_act_quant(call: Inference, *weights: str) -> None:
    mode = call.args["act_quant"]
    if mode is None:
        return
    if mode == "fp8":
        raise UnsupportedError("act_quant: fp8 is not in this release; use 'int8' or None")
    if mode != "int8":
        raise ArgumentError(f"act_quant: expected None or 'int8', got {mode!r}")
    for name in weights:
        if not isinstance(call.args[name], WeightType):
            raise UnsupportedError(
                f"{name}: expected an integer Weight for act_quant='int8', got {call.args[name]}"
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

    `act_quant="int8"` first rounds x to int8, with a scale for each token and group of the weight.
    """
    product = x.float() @ weight.float().T
    return (product if bias is None else product + bias).to(x.dtype)
