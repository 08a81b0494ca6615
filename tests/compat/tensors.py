"""Small tensors, and the engines' tolerances."""

import torch

# The engines' own tolerances, as (atol, rtol).
VLLM = {torch.float32: (1e-5, 1.3e-6), torch.float16: (1e-3, 1e-3), torch.bfloat16: (1e-3, 1.6e-2)}
SGLANG = {torch.float16: (1e-3, 1e-3), torch.bfloat16: (1e-2, 1e-2)}


def close(actual, expected, tolerance):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual, expected, atol=tolerance[0], rtol=tolerance[1])


def sliced(dtype, *shape, scale=1.0):
    """Random rows that start one element into their storage, and have gaps between them."""
    return (torch.randn(*shape[:-1], shape[-1] + 3) * scale).to(dtype)[..., 1:-2]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)
