"""Convolution, Mamba's scan and the delta rule."""

from collections.abc import Iterator
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn
from kernmill._conformance.measure import IDENTICAL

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


def _conv_transposed_states(dtype: torch.dtype, dim: int, width: int) -> Calls:
    for args in causal_conv1d(dtype, dim, width, packed=True):
        yield args | {"states": args["states"].mT.contiguous()}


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


def _scan_in_place(dtype: torch.dtype, dim: int, size: int) -> Calls:
    """With prefix caching."""
    for args in selective_scan(dtype, dim, 1, size, packed=True):
        lengths, block = args["query_start"].diff(), 12
        table, first = torch.randperm(80).view(8, 10)[: len(lengths)].int(), lengths % 2 + 1
        table[args.pop("slots") < 0] = -1
        yield args | {
            "states": randn(dtype, 80, dim, size),
            "slot_table": table,
            "initial_column": first - lengths % 2,
            "first_column": first,
            "last_column": first + lengths // block,
            "block_size": block,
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


def _delta_gates(dtype: torch.dtype, heads: int) -> Calls:
    for tokens in (5, 0):
        a, b = randn(dtype, 2, tokens, heads, scale=6)
        inputs = {"a": a, "b": b, "A_log": randn(F32, heads), "dt_bias": randn(dtype, heads)}
        g, beta = torch.zeros(2, tokens, heads)
        yield inputs | {"g": g.clone(), "beta": beta.clone(), "sharpness": 0.5, "threshold": 2.0}


def _split_projections(
    dtype: torch.dtype, key_heads: int, per_key: int, key: int, value: int
) -> Calls:
    for tokens in (3, 0):
        qkvz = randn(dtype, tokens, key_heads, 2 * key + 2 * per_key * value)
        yield {"qkvz": qkvz, "ba": randn(dtype, tokens, key_heads, 2 * per_key), "key_size": key}


CASES = [
    case(causal_conv1d, BF16, 1064, 4, packed=True, activation="silu"),
    case(causal_conv1d, F32, 37, 3, strided=True, portable=True),
    case(causal_conv1d, F16, 20, 2, stateless=True),
    case(_conv_transposed_states, BF16, 44, 4, strided=True),
    case(selective_scan, F32, 42, 2, 16, packed=True, strided=True, portable=True),
    case(selective_scan, F16, 6, 1, 150, bare=True),
    case(_scan_in_place, BF16, 20, 5),
    case(gated_delta_rule, F32, 1, 2, 20, 37, packed=True, normalize=True, strided=True),
    case(gated_delta_rule, BF16, 1, 2, 128, 32, packed=True, normalize=True),
    case(gated_delta_rule, F16, 1, 1, 40, 24, stateless=True, scale=0.5, strided=True),
    case(_delta_gates, F32, 11, strided=True),
    case(_split_projections, BF16, 3, 2, 16, 12, strided=True, bound=IDENTICAL),
]
