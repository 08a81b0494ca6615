"""Matrix products."""

from kernmill._conformance.reference.common import Array


def linear(x: Array, weight: Array, bias: Array = None, act_quant: str | None = None) -> Array:
    return x @ weight.T + (0 if bias is None else bias)
