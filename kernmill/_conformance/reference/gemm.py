"""Matrix products."""

from kernmill._conformance.reference.common import Array


def linear(x: Array, weight: Array, bias: Array = None, act_quant: str | None = None) -> Array:
    return x @ weight.T + (0 if bias is None else bias)


def _scaled_linear(
    x: Array, x_scale: Array, weight: Array, bias: Array = None, x_zero: Array = None,
    out_dtype: str = "bf16",
) -> Array:  # fmt: skip
    """Of signed codes. Groups have 128 columns."""
    scales = x_scale[:, :, 0]
    if scales.shape[1] > 1:
        scales = scales.repeat(128, axis=1)[:, : x.shape[1]]
    return linear((x - (0 if x_zero is None else x_zero)) * scales, weight, bias)
