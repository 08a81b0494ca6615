"""The experts' layers of SGLang, which vLLM has too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernmill.compat._encodings import awq_encoding, byte_encoding
from kernmill.compat._weights import weight_of
from kernmill.errors import ArgumentError
from kernmill.runtime.weight import Weight

FLOAT, INT8, FP8, INT4 = range(4)  # SGLang's numbers for the methods.
ACT_QUANT = {FLOAT: None, INT8: "int8", FP8: None, INT4: "int8"}


def method_of(use_int8_w8a8: bool, use_fp8_w8a16: bool) -> int:
    if use_int8_w8a8 and use_fp8_w8a16:
        raise ArgumentError("expected use_int8_w8a8 or use_fp8_w8a16, got both")
    return INT8 if use_int8_w8a8 else FP8 if use_fp8_w8a16 else FLOAT


def weight_for(
    method: int,
    weight: Tensor,
    scale: Tensor | None,
    zero: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    ids: Tensor | None = None,
) -> Tensor | Weight:
    """A matrix, or with `ids` a stack of experts. What the method does not need is not read."""
    if method not in ACT_QUANT:
        raise ArgumentError(f"moe_comp_method: expected 0, 1, 2 or 3, got {method}")
    if method == FLOAT:
        return weight
    if scale is None:
        raise ArgumentError("expected scales with this method")
    rank = 2 if ids is None else 3
    if method == INT4:
        if zero is None:
            raise ArgumentError("expected zero points with this method")
        return weight_of(*awq_encoding(weight, zero, scale, rank=rank), ids=ids)
    if method == FP8 and block_size is None:
        raise ArgumentError("expected block_size with this method")
    if weight.dtype != (due := torch.int8 if method == INT8 else torch.float8_e4m3fn):
        raise ArgumentError(f"expected weights of {due} with this method, got {weight.dtype}")
    block = block_size if method == FP8 else None
    return weight_of(*byte_encoding(weight, scale, block, rank=rank), ids=ids)


def like_first(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
