# mypy: ignore-errors
"""Tolerances, and the measure of an error."""

import numpy as np
import torch

import kernmill as km

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
INT8_ACTIVATIONS = 2e-2
FP8_ACTIVATIONS = 4e-2  # Three bits of fraction round by 2.7e-2. An MoE layer rounds three times.


def exact(value):
    """A tensor or a Weight as a float64 or int64 array of its own."""
    if isinstance(value, km.Weight):
        value = value.dequantize()
    if not isinstance(value, torch.Tensor):
        return value
    wide = torch.float64 if value.is_floating_point() else torch.int64
    return value.detach().cpu().to(wide, copy=True).numpy()


def error(actual, expected):
    """The relative L2 error. Infinities must agree exactly, and any NaN makes it NaN."""
    actual, expected = exact(actual), exact(expected)
    assert actual.shape == expected.shape
    differing = actual != expected
    distance = np.linalg.norm(actual[differing] - expected[differing])
    return distance and distance / np.linalg.norm(expected[np.isfinite(expected)])
