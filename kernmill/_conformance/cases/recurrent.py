"""Convolution, Mamba's scan and the delta rule."""

from collections.abc import Iterator
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn

SLOTS = 9


def _batches(packed: bool) -> Iterator[tuple[int, int, Args]]:
    """The batch, the tokens and the sequences' arguments. When packed, the fourth is padding."""
    if not packed:
        yield from ((batch, tokens, {}) for batch, tokens in ((3, 1), (2, 70), (2, 0), (0, 5)))
        return
    for lengths in ([15, 2, 0, 20, 1, 25, 83], [1, 1, 1, 1], []):
        slots = torch.randperm(SLOTS)[: len(lengths)].int()
        slots[3:4] = -1
        yield 1, sum(lengths), {
            "query_start": torch.tensor([0, *lengths]).cumsum(0).int(),
            "slots": slots,
            "has_state": torch.arange(len(lengths)) % 3 != 2,
        }  # fmt: skip


def causal_conv1d(
    dtype: torch.dtype, dim: int, width: int, packed: bool = False, stateless: bool = False,
    **options: Any,
) -> Calls:  # fmt: skip
    for batch, tokens, sequences in _batches(packed):
        yield {
            "x": randn(dtype, batch, tokens, dim),
            "weight": randn(dtype, dim, width),
            "bias": None if stateless else randn(dtype, dim),
            "states": None if stateless else randn(dtype, SLOTS, dim, width - 1),
            **sequences,
            **options,
        }


def selective_scan(
    dtype: torch.dtype, dim: int, groups: int, size: int, packed: bool = False, bare: bool = False
) -> Calls:
    for batch, tokens, sequences in _batches(packed):
        extras = {
            "states": randn(F32, SLOTS, dim, size),
            "D": randn(F32, dim),
            "z": randn(dtype, batch, dim, tokens),
            "delta_bias": randn(F32, dim, scale=3),
            "softplus": True,
        }
        yield {
            "u": randn(dtype, batch, dim, tokens),
            "delta": randn(dtype, batch, dim, tokens, scale=0.3).abs(),
            "A": -torch.rand(dim, size),
            **{name: randn(dtype, batch, groups, size, tokens) for name in "BC"},
            **({} if bare else extras),
            **sequences,
        }


def gated_delta_rule(
    dtype: torch.dtype, key_heads: int, heads: int, key: int, value: int, packed: bool = False,
    stateless: bool = False, **options: Any,
) -> Calls:  # fmt: skip
    for batch, tokens, sequences in _batches(packed):
        g = -torch.rand(batch, tokens, heads) / 8
        g[:, 40:41], g[:, 100:101, 0] = -30, -torch.inf
        size = 1 if options.get("normalize") else key**-0.5
        yield {
            **{name: randn(dtype, batch, tokens, key_heads, key, scale=size) for name in "qk"},
            "v": randn(dtype, batch, tokens, heads, value),
            "g": g,
            "beta": torch.rand(batch, tokens, heads).to(dtype),
            "states": None if stateless else randn(F32, SLOTS, heads, key, value),
            **sequences,
            **options,
        }


CASES = [
    case(causal_conv1d, BF16, 1064, 4, packed=True, activation="silu"),
    case(causal_conv1d, F32, 37, 3, strided=True, portable=True),
    case(causal_conv1d, F16, 20, 2, stateless=True),
    case(selective_scan, F32, 42, 2, 16, packed=True, strided=True, portable=True),
    case(selective_scan, F16, 6, 1, 150, bare=True),
    case(gated_delta_rule, F32, 1, 2, 20, 37, packed=True, normalize=True, strided=True),
    case(gated_delta_rule, BF16, 1, 2, 128, 32, packed=True, normalize=True),
    case(gated_delta_rule, F16, 1, 1, 40, 24, stateless=True, scale=0.5, strided=True),
]
