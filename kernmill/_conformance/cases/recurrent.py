"""Convolution, Mamba's scan and the delta rule."""

from collections.abc import Iterator
from typing import Any

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn

SLOTS = 9


def _batches(packed: bool, drafts: int) -> Iterator[tuple[int, int, Args]]:
    """The batch, the tokens and the sequences' arguments. When packed, the fourth is padding."""
    if not packed:
        yield from ((batch, tokens, {}) for batch, tokens in ((3, 1), (2, 70), (2, 0), (0, 5)))
        return
    for lengths in ([15, 2, 0, 20, 1, 25, 83], [drafts] * 4, []):
        slots = torch.randperm(SLOTS * drafts).view(SLOTS, drafts)[: len(lengths)].int()
        slots[3:4], slots[5:6, 1:2] = -1, -1  # The sixth keeps no state after its second token.
        order = torch.arange(len(lengths))
        yield 1, sum(lengths), {
            "query_start": torch.tensor([0, *lengths]).cumsum(0).int(),
            "has_state": order % 3 != 2,
            **({"slots": slots, "accepted": order % drafts + 1} if drafts > 1 else
               {"slots": slots[:, 0]}),
        }  # fmt: skip


def causal_conv1d(
    dtype: torch.dtype, dim: int, width: int, packed: bool = False, stateless: bool = False,
    drafts: int = 1, **options: Any,
) -> Calls:  # fmt: skip
    for batch, tokens, sequences in _batches(packed, drafts):
        yield {
            "x": randn(dtype, batch, tokens, dim),
            "weight": randn(dtype, dim, width),
            "bias": None if stateless else randn(dtype, dim),
            "states": None if stateless else randn(dtype, SLOTS * drafts, dim, width - 1),
            **sequences,
            **options,
        }


def selective_scan(
    dtype: torch.dtype, dim: int, groups: int, size: int, packed: bool = False, bare: bool = False,
    drafts: int = 1,
) -> Calls:  # fmt: skip
    for batch, tokens, sequences in _batches(packed, drafts):
        extras = {
            "states": randn(F32, SLOTS * drafts, dim, size),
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
    stateless: bool = False, drafts: int = 1, by_channel: bool = False, mamba2: bool = False,
    narrow_states: bool = False, **options: Any,
) -> Calls:  # fmt: skip
    if mamba2:
        options |= {"erase": False, "D": randn(F32, heads), "transposed_states": True, "scale": 1.0}
    state = (value, key) if options.get("transposed_states") else (key, value)
    for batch, tokens, sequences in _batches(packed, drafts):
        g = -torch.rand(batch, tokens, heads, *[key] * by_channel) / 8
        g[:, 40:41], g[:, 100:101, 0] = -30, -torch.inf
        if by_channel:  # Some channels forget within a token or two, while the others remember.
            g[..., ::5] *= 200
        size = 1 if options.get("normalize") else key**-0.5
        states = randn(dtype if narrow_states else F32, SLOTS * drafts, heads, *state)
        yield {
            **{name: randn(dtype, batch, tokens, key_heads, key, scale=size) for name in "qk"},
            "v": randn(dtype, batch, tokens, heads, value),
            "g": g,
            "beta": torch.rand(batch, tokens, heads).to(dtype),
            "states": None if stateless else states,
            **sequences,
            **options,
        }


_UNIT_KEYS: Args = {"packed": True, "normalize": True}
CASES = [
    case(causal_conv1d, BF16, 1064, 4, packed=True, activation="silu"),
    case(causal_conv1d, F32, 37, 3, strided=True, portable=True),
    case(causal_conv1d, F16, 20, 2, stateless=True),
    case(causal_conv1d, F16, 40, 3, packed=True, drafts=5, strided=True),
    case(selective_scan, F32, 42, 2, 16, packed=True, strided=True, portable=True),
    case(selective_scan, F16, 6, 1, 150, bare=True),
    case(selective_scan, BF16, 6, 1, 8, packed=True, drafts=3),
    case(gated_delta_rule, F32, 1, 2, 20, 37, **_UNIT_KEYS, strided=True),
    case(gated_delta_rule, BF16, 1, 2, 128, 32, **_UNIT_KEYS),
    case(gated_delta_rule, F16, 1, 1, 40, 24, stateless=True, scale=0.5, strided=True),
    case(gated_delta_rule, F16, 1, 1, 72, 136, **_UNIT_KEYS, by_channel=True),
    case(gated_delta_rule, BF16, 1, 2, 32, 64, packed=True, mamba2=True, narrow_states=True),
    case(gated_delta_rule, F32, 1, 2, 21, 40, packed=True, mamba2=True, by_channel=True, drafts=3,
         strided=True, portable=True),
]  # fmt: skip
