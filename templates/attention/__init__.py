"""Paged attention, and the writes to its cache."""

from collections.abc import Callable, Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates.attention import cpu, mma
from kernmill.templates.attention.skeleton import Shape, Skeleton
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


def _plain(shape: Shape, target: Target) -> Skeleton:
    return Skeleton("attention/plain.cc.j2", 1, wanted_units=64 + 16 * target.processors)


def _attention(
    choose: Callable[[Shape, Target], Skeleton], call: Call, target: Target
) -> Iterator[Launch]:
    (tokens, heads, head_size), (seqs, pages) = call["q"].shape, call["block_table"].shape
    _, block_size, kv_heads, value_size = call["v_cache"].shape
    mixed = call["query_start"] is not None
    shape = Shape(heads, kv_heads, head_size, value_size, block_size, mixed)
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
    Kernel(
        _OP, "vector", "tuned", partial(_attention, cpu.skeleton), "cpu", lambda c, t: vector_isa(t)
    ),
    Kernel(
        _OP,
        "mma",
        "tuned",
        partial(_attention, mma.skeleton),
        "cuda",
        lambda c, t: tensor_core_dtype(c["q"]),
    ),
    Kernel(_OP, "simd", "portable", partial(_attention, cpu.skeleton), "cpu"),
    Kernel(_OP, "plain", "portable", partial(_attention, _plain)),
    Kernel("write_kv", "rows", "tuned", _write_kv),
)
