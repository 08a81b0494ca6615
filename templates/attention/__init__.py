"""Paged attention, and the writes to its cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates.attention import cpu, mma, wgmma
from kernmill.templates.attention.skeleton import MOST_SPLITS, Shape, Skeleton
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
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most, round_up

_INPUTS = ("q", "k_cache", "v_cache", "block_table", "seq_lens", "query_start", "alibi_slopes")
_SCALARS = ("scale", "window", "softcap", "k_scale", "v_scale")


def _plain(shape: Shape, target: Target) -> Skeleton:
    return Skeleton("attention/plain.cc.j2", 1, wanted_units=64 + 16 * target.processors)


class _Cuts(NamedTuple):
    units: Size
    splits: Size  # Of a sequence's keys, at most.
    parts: Size  # The splits of all tokens, at most.
    args: dict[str, Size]


def _cuts(shape: Shape, skeleton: Skeleton, tokens: Size, seqs: Size, pages: Size) -> _Cuts:
    across = shape.kv_heads // skeleton.heads_together
    tiles_a_token = ceil_div(shape.group, skeleton.tile_rows)
    limit = least(skeleton.most_splits, MOST_SPLITS)
    possible = least(ceil_div(pages * shape.block_size, skeleton.shortest_split), limit)
    if skeleton.balanced:
        wanted = max(1, skeleton.wanted_units // (across * tiles_a_token))
        splits = most(1, least(wanted, possible))
        parts = least(tokens * splits, tokens + wanted)
        return _Cuts(parts * tiles_a_token * across, splits, parts, {"wanted": wanted})
    tiles = tokens * tiles_a_token
    if shape.mixed:  # However the tokens are shared out, and with padding after the last.
        tiles = div(tokens * shape.group, skeleton.tile_rows) + seqs + 1
    splits = most(1, least(div(skeleton.wanted_units, most(tiles * across, 1)), possible))
    return _Cuts(tiles * across * splits, splits, tokens * splits, {"tiles": tiles})


def _attention(
    choose: Callable[[Shape, Target], Skeleton], call: Call, target: Target
) -> Iterator[Launch]:
    (tokens, heads, head_size), (seqs, pages) = call["q"].shape, call["block_table"].shape
    _, block_size, kv_heads, value_size = call["v_cache"].shape
    mixed = call["query_start"] is not None
    shape = Shape(heads, kv_heads, head_size, value_size, block_size, mixed, call["k_cache"].dtype)
    skeleton = choose(shape, target)

    cuts = _cuts(shape, skeleton, tokens, seqs, pages)
    is_split = at_most(2, cuts.splits)
    parts = cuts.parts * heads * is_split
    outputs = {
        **{name: call[name] for name in ("sinks", "out", "lse")},
        "parts": temporary("f32", parts, round_up(value_size, 8)),
        "part_lses": temporary("f32", parts),
        "spans": temporary("i32", tokens, 2) if skeleton.balanced else None,
        "splits": cuts.splits,
    }
    constants = {**shape._asdict(), "causal": call["causal"]}
    units, args = cuts.units, {name: call[name] for name in (*_INPUTS, *_SCALARS)} | cuts.args
    if skeleton.blocks:
        units, claimed = least(units, skeleton.blocks), {"claimed": temporary("i32", 1)}
        args |= claimed | {"all_units": cuts.units, "blocks": units}
        more = 1 - at_most(cuts.units, skeleton.blocks)
        yield Launch("attention/reset.cc.j2", 1, claimed, writes=("claimed",), when=more)
    yield Launch(
        skeleton.template,
        units=units,
        args=args | outputs,
        writes=("out", "lse", "parts", "part_lses", "spans", "claimed"),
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
        scratch=4 * MOST_SPLITS,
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


def _for_vector(call: Call, target: Target) -> Iterator[str]:
    return vector_isa(target)


def _for_mma(call: Call, target: Target) -> Iterator[str]:
    return tensor_core_dtype(call["q"])


_OP = "paged_attention"
KERNELS = (
    Kernel(_OP, "vector", "tuned", partial(_attention, cpu.skeleton), "cpu", _for_vector),
    Kernel(_OP, "wgmma", "tuned", partial(_attention, wgmma.skeleton), "cuda", wgmma.unmet),
    Kernel(_OP, "mma", "tuned", partial(_attention, mma.skeleton), "cuda", _for_mma),
    Kernel(_OP, "simd", "portable", partial(_attention, cpu.skeleton), "cpu"),
    Kernel(_OP, "plain", "portable", partial(_attention, _plain)),
    Kernel("write_kv", "rows", "tuned", _write_kv),
)
