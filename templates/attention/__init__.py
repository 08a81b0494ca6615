"""Paged attention, and the writes to its cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates.kernel import (
    Call,
    Kernel,
    Launch,
    bad_index,
    team_for,
    tensor_core_dtype,
    vector_isa,
)
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import at_most, ceil_div, div, least, most, round_up

_INPUTS = ("q", "k_cache", "v_cache", "block_table", "seq_lens", "query_start", "alibi_slopes")
_SCALARS = ("scale", "window", "softcap")
_MOST_SPLITS = 128


class _Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    block_size: int
    mixed: bool  # Sequences may have many queries.

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


class _Skeleton(NamedTuple):
    """How a template wants the work cut up: see work.h.j2."""

    template: str
    tile_rows: int
    heads_together: int = 1  # KV heads in a unit.
    wanted_units: int = 64  # Keys are split until there are about this many.
    shortest_split: int = 256
    team: int = 32
    scratch: int = 0
    constants: tuple[tuple[str, Any], ...] = ()


def _cpu(shape: _Shape, target: Target) -> _Skeleton:
    widths = round_up(shape.head_size, 8) + round_up(shape.value_size, 8)
    if not shape.mixed:  # All heads of a key lie together, so one thread streams through them.
        scratch = 4 * shape.heads * (widths + 16)
        return _Skeleton("attention/cpu.cc.j2", shape.group, shape.kv_heads, scratch=scratch)
    rows, keys = 96, 32
    scratch = 4 * ((rows + keys) * widths + rows * (keys + 16))
    return _Skeleton("attention/cpu.cc.j2", rows, scratch=scratch, constants=(("keys", keys),))


def _mma(shape: _Shape, target: Target) -> _Skeleton:
    """Four warps share out a tile's rows, or when decoding, its keys."""
    padded = round_up(shape.head_size, 16), round_up(shape.value_size, 16)
    row_warps = 4 if shape.mixed else 1
    keys = 32 if shape.mixed and max(padded) > 128 else 64
    stage = keys * (2 * (sum(padded) + 16) + 4)
    stages = 3 if not shape.mixed and 3 * stage <= target.shared_bytes // 2 else 2
    scratch = max(stages * stage, 4 * 64 * (padded[1] + 12))
    resident = min(4, max(1, target.shared_bytes // (scratch + 1024)))
    return _Skeleton(
        "attention/mma.cc.j2",
        tile_rows=16 * row_warps,
        wanted_units=resident * target.processors,
        shortest_split=128,
        team=128,
        scratch=scratch,
        constants=(("row_warps", row_warps), ("keys", keys), ("stages", stages)),
    )


def _plain(shape: _Shape, target: Target) -> _Skeleton:
    return _Skeleton("attention/plain.cc.j2", 1, wanted_units=64 + 16 * target.processors)


def _attention(
    choose: Callable[[_Shape, Target], _Skeleton], call: Call, target: Target
) -> Iterator[Launch]:
    (tokens, heads, head_size), (seqs, pages) = call["q"].shape, call["block_table"].shape
    _, block_size, kv_heads, value_size = call["v_cache"].shape
    mixed = call["query_start"] is not None
    shape = _Shape(heads, kv_heads, head_size, value_size, block_size, mixed)
    skeleton = choose(shape, target)

    tiles = tokens * ceil_div(shape.group, skeleton.tile_rows)
    if mixed:  # A bound that holds however the tokens are shared out, with padding after the last.
        tiles = div(tokens * shape.group, skeleton.tile_rows) + seqs + 1
    units = tiles * (kv_heads // skeleton.heads_together)
    possible = least(ceil_div(pages * block_size, skeleton.shortest_split), _MOST_SPLITS)
    splits = most(1, least(div(skeleton.wanted_units, most(units, 1)), possible))
    is_split = at_most(2, splits)
    parts = tokens * heads * splits * is_split
    outputs = {
        **{name: call[name] for name in ("sinks", "out", "lse")},
        "parts": temporary("f32", parts, round_up(value_size, 8)),
        "part_lses": temporary("f32", parts),
        "splits": splits,
    }
    constants = {**shape._asdict(), "causal": call["causal"]}
    yield Launch(
        skeleton.template,
        units=units * splits,
        args={name: call[name] for name in (*_INPUTS, *_SCALARS)} | outputs | {"tiles": tiles},
        writes=("out", "lse", "parts", "part_lses"),
        constants=constants | skeleton._asdict() | dict(skeleton.constants),
        faults={
            "BAD_PAGE": bad_index(call.op, "block_table", "-1 or a block of the cache"),
            "BAD_LENGTH": bad_index(call.op, "seq_lens", "0 to pages * block_size"),
            "BAD_START": bad_index(call.op, "query_start", "a rise from 0 to at most tokens"),
        },
        team=skeleton.team,
        scratch=skeleton.scratch,
        form="prefill and mixed batches" if mixed else "decode",
    )
    yield Launch(
        "attention/merge.cc.j2",
        units=tokens * heads,
        args=outputs,
        writes=("out", "lse"),
        constants=constants,
        work=8 * value_size,
        scratch=4 * _MOST_SPLITS,
        when=is_split,
        form="merge, where too few sequences make it split their keys",
    )


def _write_kv(call: Call, target: Target) -> Iterator[Launch]:
    (tokens, kv_heads, head_size), value_size = call["k"].shape, call["v"].shape[2]
    width = kv_heads * (head_size + value_size)
    yield Launch(
        "attention/write_kv.cc.j2",
        units=tokens,
        args=call.args,
        writes=("k_cache", "v_cache"),
        constants={"kv_heads": kv_heads, "head_size": head_size, "value_size": value_size},
        faults={"BAD_SLOT": bad_index(call.op, "slots", "-1 or a slot of the cache")},
        work=width,
        team=team_for(width),
    )


_OP = "paged_attention"
KERNELS = (
    Kernel(_OP, "avx2", "tuned", partial(_attention, _cpu), "cpu", lambda c, t: vector_isa(t)),
    Kernel(
        _OP,
        "mma",
        "tuned",
        partial(_attention, _mma),
        "cuda",
        lambda c, t: tensor_core_dtype(c["q"]),
    ),
    Kernel(_OP, "simd", "portable", partial(_attention, _cpu), "cpu"),
    Kernel(_OP, "plain", "portable", partial(_attention, _plain)),
    Kernel("write_kv", "rows", "tuned", _write_kv),
)
