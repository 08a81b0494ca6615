# mypy: ignore-errors
"""Matrix products."""


def linear(x, weight, bias=None, act_quant=None):
    return x @ weight.T + (0 if bias is None else bias)


def _scaled_linear(x, x_scale, weight, bias=None, x_zero=None, out_dtype="bf16"):
    """Of signed codes. Groups have 128 columns."""
    scales = x_scale[:, :, 0]
    if scales.shape[1] > 1:
        scales = scales.repeat(128, axis=1)[:, : x.shape[1]]
    return linear((x - (0 if x_zero is None else x_zero)) * scales, weight, bias)
