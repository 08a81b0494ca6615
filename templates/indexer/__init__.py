"""The indexer of sparse attention, which scores each key for each query."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import (
    SMS,
    Call,
    Kernel,
    Launch,
    bad_index,
    tensor_core_dtype,
    vector_isa,
)
from kernmill.templates.symbolic import Size, ceil_div, div, least, most, round_up

_WARPS = 4
_MOST_TOKENS = 32  # That share one load of a unit's keys.


def _launch(kind: str, call: Call, keys: int, tokens: Size = 1, **constants: Any) -> Launch:
    """A unit scores so many keys for so many tokens."""
    count, heads, size = call["q"].shape
    sizes = {"heads": heads, "head_size": size, "block_size": call["k_cache"].shape[1]}
    return Launch(
        f"indexer/{kind}.cc.j2",
        units=ceil_div(count, tokens) * ceil_div(call["scores"].shape[1], keys),
        args={**call.args, "unit_tokens": tokens},
        writes=("scores",),
        constants={**sizes, "unit_keys": keys, **constants},
        faults={
            "BAD_SEQ": bad_index(call.op, "seq_ids", "-1 or a row of block_table"),
            "BAD_LENGTH": bad_index(
                call.op, "lengths", "at most the keys of scores and of the table"
            ),
            "BAD_PAGE": bad_index(call.op, "block_table", "-1 or a block of the cache"),
        },
        team=32 * _WARPS,
    )


def _vector(call: Call, target: Target) -> Iterator[Launch]:
    _, heads, size = call["q"].shape
    vectors = min(-(-heads // target.lanes), target.vector_registers // 8)
    keys, padded = 6, round_up(heads, vectors * target.lanes)
    launch = _launch("cpu", call, 1020, vectors=vectors, tile_keys=keys, uneven=True)
    yield replace(launch, scratch=round_up(4 * (round_up(size, 16) + 1) * (padded + keys), 64))


def _mma(call: Call, target: Target) -> Iterator[Launch]:
    tokens, _, size = call["q"].shape
    tiles = max(1, min(4, (512 if target.device == "cuda" else 128) // size))
    keys = 16 * tiles * _WARPS
    waves = div(tokens * ceil_div(call["scores"].shape[1], keys), 8 * SMS)
    shared = most(1, least(waves, _MOST_TOKENS))
    yield _launch("mma", call, keys, shared, tiles=tiles, uses_fragments=True)


def _for_mma(call: Call, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(call["q"])
    if call["q"].shape[2] > 512:
        yield "needs a head size of at most 512"


def _plain(call: Call, target: Target) -> Iterator[Launch]:
    yield _launch("plain", call, 32 * _WARPS)


KERNELS = (
    Kernel("indexer_scores", "vector", "tuned", _vector, "cpu", lambda _, to: vector_isa(to)),
    Kernel("indexer_scores", "mma", "tuned", _mma, "gpu", _for_mma),
    Kernel("indexer_scores", "plain", "portable", _plain),
)
