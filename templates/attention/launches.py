"""Turns a call of attention and a kernel's config into launches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates import kv_cache
from kernmill.templates.attention.config import MOST_SPLITS, Config, Shape
from kernmill.templates.kernel import Call, Launch, bad_index, team_for
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most, round_up

_INPUTS = ["q", "k_cache", "v_cache", "block_table", "seq_lens", "query_start", "alibi_slopes"]
_INPUTS += ["table_rows", "query_counts", "first_key", "k_new", "v_new"]
_SCALARS = ("scale", "window", "softcap")
_FAULTS = {  # By the argument that can have them.
    "block_table": ("BAD_PAGE", "-1 or a block of the cache"),
    "seq_lens": ("BAD_LENGTH", "0 to pages * block_size"),
    "query_start": ("BAD_START", "a rise from 0 to at most tokens"),
    "table_rows": ("BAD_ROW", "-1 or a row of block_table"),
    "first_key": ("BAD_FIRST", "0 to the sequence's length"),
}


class _Sparsity(NamedTuple):
    stride: int
    block: int
    local: int
    step: int
    rank: int


class _Cuts(NamedTuple):
    units: Size
    splits: Size  # Of a sequence's keys, at most.
    partials: Size  # The splits of all tokens, at most.
    args: dict[str, Size]


def shape_of(call: Call) -> Shape:
    (_, heads, head_size), cache = call["q"].shape, call["k_cache"]
    if len(cache.shape) == 3:
        layout, kv_heads, block_size = "split", cache.shape[1], cache.shape[2] // head_size
    else:
        layout, (_, block_size, kv_heads, _) = "rows" if call["v_cache"] else "latent", cache.shape
    sizes = heads, kv_heads, head_size, call["out"].shape[2], block_size
    return Shape(*sizes, call["query_start"] is not None, cache.dtype, layout)


def _inputs(call: Call, shape: Shape) -> dict[str, Any]:
    """In every layout, a cache is indexed by block, offset and head to where a row starts."""
    args = {name: call[name] for name in (*_INPUTS, *_SCALARS)}
    if shape.layout == "latent":
        args |= {"v_cache": args["k_cache"], "v_new": args["k_new"]}
    if shape.layout == "split":
        for name, step in (("k_cache", call["piece"]), ("v_cache", 1)):
            (blocks, kv_heads, _), (outer, across, _) = args[name].shape, args[name].strides
            sizes = blocks, shape.block_size, kv_heads, shape.head_size
            args[name] = replace(args[name], shape=sizes, strides=(outer, step, across, 1))
    if call["causal"]:
        args["lookahead"] = call["lookahead"]
    args = {n: _without_idle_strides(v) if isinstance(v, View) else v for n, v in args.items()}
    return args | kv_cache.scales(call, shape.kv_heads)


def _without_idle_strides(view: View) -> View:
    """A launch has few words for its arguments."""
    return view.broadcast_to(view.shape)


def _sparsity(call: Call) -> _Sparsity | None:
    if (call["sparse_stride"] or 0) <= 1:
        return None
    stride, block, local, step = (call[f"sparse_{name}"] for name in _Sparsity._fields[:-1])
    return _Sparsity(stride, block, local, step, call["rank"])


def _cuts(call: Call, shape: Shape, config: Config) -> _Cuts:
    tokens, seqs, table = call["q"].shape[0], call["seq_lens"].shape[0], call["block_table"]
    keys = (table.shape[1] if table else call["k_cache"].shape[0]) * shape.block_size
    across = shape.kv_heads // config.heads_together
    tiles_a_token = ceil_div(shape.group, config.block_m)
    limit = least(config.most_splits, MOST_SPLITS)
    possible = least(ceil_div(keys, config.shortest_split), limit)
    if config.balanced:
        wave = most(1, div(config.wanted_units, across * tiles_a_token))
        # A few sequences more would make a thin second wave. Long ones are split to fill it.
        wanted = wave * (1 + at_most(wave + 1, tokens) * at_most(3 * tokens, 4 * wave))
        splits = most(1, least(wanted, possible))
        partials = least(tokens * splits, tokens + wanted)
        return _Cuts(
            partials * tiles_a_token * across, splits, partials, {"wave": wave, "wanted": wanted}
        )
    tiles = spared = tokens * tiles_a_token
    if (
        shape.mixed
    ):  # However the tokens are shared out, and with padding: see scheduler/varlen.h.j2.
        tiles = div(tokens * shape.group, config.block_m) + seqs + 1
        spared = tiles + seqs if call["query_counts"] else tiles
    splits = most(1, least(div(config.wanted_units, most(tiles * across, 1)), possible))
    args = {"tiles": spared}
    if config.gathered_rows and not call["k_new"]:  # Whose heads lie otherwise than a cache's.
        for_decode = least(ceil_div(4 * config.wanted_units, most(seqs, 1)), possible)
        splits = most(splits, for_decode * at_most(tokens, seqs))
        args["gathers"] = at_most(config.wanted_units, seqs * splits)  # If enough units remain.
    return _Cuts(spared * across * splits, splits, tokens * splits, args)


def attention(
    choose: Callable[[Shape, Target], Config], call: Call, target: Target
) -> Iterator[Launch]:
    shape, tokens = shape_of(call), call["q"].shape[0]
    config = choose(shape, target)

    cuts = _cuts(call, shape, config)
    is_split = at_most(2, cuts.splits)
    partials = cuts.partials * shape.heads * is_split
    outputs = {
        **{name: call[name] for name in ("sinks", "out", "lse")},
        "partials": temporary("f32", partials, round_up(shape.value_size, 8)),
        "partial_lses": temporary("f32", partials),
        "split_ranges": temporary("i32", tokens, 2) if config.balanced else None,
        "splits": cuts.splits,
    }
    masks = {"causal": call["causal"] is not False, "top_left": bool(call["top_left"])}
    constants = {**shape._asdict(), **masks, "sparsity": _sparsity(call)}
    units, args = cuts.units, _inputs(call, shape) | cuts.args
    if config.blocks:
        units, claimed = least(units, config.blocks), {"claimed": temporary("i32", 1)}
        args |= claimed | {"all_units": cuts.units, "blocks": units}
        more = 1 - at_most(cuts.units, config.blocks)
        yield Launch("attention/scheduler/reset.cc.j2", 1, claimed, writes=("claimed",), when=more)
    yield Launch(
        config.template,
        units=units,
        args=args | outputs,
        writes=("out", "lse", "partials", "partial_lses", "split_ranges", "claimed"),
        constants=constants | config._asdict() | dict(config.constants),
        faults={
            fault: bad_index(call.op, name, expected)
            for name, (fault, expected) in _FAULTS.items()
            if call[name]
        },
        team=config.team,
        scratch=config.scratch,
        form="prefill and mixed batches" if shape.mixed else "decode",
    )
    yield Launch(
        "attention/merge.cc.j2",
        units=tokens * shape.heads,
        args=outputs,
        writes=("out", "lse"),
        constants=constants,
        work=8 * shape.value_size,
        team=team_for(shape.value_size),
        scratch=4 * MOST_SPLITS,
        brief=True,
        when=is_split,
        form="merge, where too few sequences make it split their keys",
    )
