"""The experts' layers of SGLang, which vLLM has too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernmill import formats
from kernmill.compat._weights import packed
from kernmill.errors import ArgumentError
from kernmill.runtime.weight import Weight

FLOAT, INT8, FP8, INT4 = range(4)  # SGLang's numbers for the methods.
ACT_QUANT = {FLOAT: None, INT8: "int8", FP8: None, INT4: "int8"}
IN_PLACE = "With `inplace` the result is hidden_states itself, though the schema shows no alias."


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
) -> Tensor | Weight:
    if method not in ACT_QUANT:
        raise ArgumentError(f"moe_comp_method: expected 0, 1, 2 or 3, got {method}")
    for name, value, due in (
        ("scales", scale, method != FLOAT),
        ("zero points", zero, method == INT4),
        ("block_size", block_size, method == FP8),
    ):
        if due != (value is not None):
            raise ArgumentError(f"expected {'' if due else 'no '}{name} with this method")
    if block_size is not None:
        return packed(formats.from_fp8, weight, scale, block=tuple(block_size))
    if method == INT4:
        return packed(formats.from_awq, weight, zero, scale)
    return packed(formats.from_int8, weight, scale) if method == INT8 else weight


def like_first(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
