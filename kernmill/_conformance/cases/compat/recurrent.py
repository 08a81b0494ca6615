"""What engines need around the recurrent ops."""

import torch

from kernmill._conformance.cases.common import BF16, F32, Calls, case, randn
from kernmill._conformance.cases.recurrent import causal_conv1d, selective_scan
from kernmill._conformance.measure import IDENTICAL


def _conv_transposed_states(dtype: torch.dtype, dim: int, width: int) -> Calls:
    for args in causal_conv1d(dtype, dim, width, packed=True):
        yield args | {"states": args["states"].mT.contiguous()}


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
    case(_conv_transposed_states, BF16, 44, 4, strided=True),
    case(_scan_in_place, BF16, 20, 5),
    case(_delta_gates, F32, 11, strided=True),
    case(_split_projections, BF16, 3, 2, 16, 12, strided=True, bound=IDENTICAL),
]
