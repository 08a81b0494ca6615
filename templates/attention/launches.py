"""Turns a call of attention and a kernel's config into launches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates import kv_cache, policy
from kernmill.templates.attention import variants
from kernmill.templates.attention.config import MOST_SPLITS, Config, Problem, Schedule
from kernmill.templates.kernel import Call, Launch, bad_index, team_for
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most, round_up

_OPTIONAL = ("block_table", "table_rows", "query_counts", "first_key", "k_new", "sinks", "lse")
_INPUTS = ("q", "k_cache", "v_cache", "v_new", "seq_lens", "query_start", *_OPTIONAL)
_FAULTS = {  # By the argument that can have them.
    "block_table": ("BAD_PAGE", "-1 or a block of the cache"),
    "seq_lens": ("BAD_LENGTH", "0 to pages * block_size"),
    "query_start": ("BAD_START", "a rise from 0 to at most tokens"),
    "table_rows": ("BAD_ROW", "-1 or a row of block_table"),
    "first_key": ("BAD_FIRST", "0 to the sequence's length"),
}


def problem_of(call: Call) -> Problem:
    (_, heads, head_size), cache = call["q"].shape, call["k_cache"]
    if len(cache.shape) == 3:
        layout, kv_heads, block_size = "split", cache.shape[1], cache.shape[2] // head_size
    else:
        layout, (_, block_size, kv_heads, _) = "rows" if call["v_cache"] else "latent", cache.shape
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "block_size": block_size}
    return Problem(
        value_size=call["out"].shape[2],
        mixed=call["query_start"] is not None,
        cache_dtype=cache.dtype,
        layout=layout,
        dtype=call["q"].dtype,
        hooks=tuple(variant.hook() for variant in variants.chosen(call.args, sizes)),
        top_left=bool(call["top_left"]),
        **sizes | {name: call[name] is not None for name in _OPTIONAL},
    )


def _inputs(call: Call, problem: Problem) -> dict[str, Any]:
    """In every layout, a cache is indexed by block, offset and head to where a row starts."""
    of_variants = (n for n, each in variants.arguments(call.op).items() if not each.is_constant)
    args = {name: call[name] for name in (*_INPUTS, *of_variants)}
    if problem.layout == "latent":
        args |= {"v_cache": args["k_cache"], "v_new": args["k_new"]}
    if problem.layout == "split":
        for name, step in (("k_cache", call["chunk"]), ("v_cache", 1)):
            (blocks, kv_heads, _), (outer, across, _) = args[name].shape, args[name].strides
            sizes = blocks, problem.block_size, kv_heads, problem.head_size
            args[name] = replace(args[name], shape=sizes, strides=(outer, step, across, 1))
    # An axis of size 1 then has a constant stride.
    args = {n: v.broadcast_to(v.shape) if isinstance(v, View) else v for n, v in args.items()}
    return args | kv_cache.scales(call, problem.kv_heads)


def _cuts(call: Call, problem: Problem, schedule: Schedule) -> tuple[Size, Size, dict[str, Size]]:
    """The counts of units and of all tokens' partials, at most, and the scheduler's arguments."""
    tokens, seqs, table = call["q"].shape[0], call["seq_lens"].shape[0], call["block_table"]
    keys = (table.shape[1] if table else call["k_cache"].shape[0]) * problem.block_size
    across = problem.kv_heads // schedule.heads_together
    tiles_a_token = ceil_div(problem.group, schedule.block_m)
    limit = least(schedule.most_splits, MOST_SPLITS)

    def splits_for(wanted: Size) -> Size:
        return policy.kv_splits(wanted, keys, schedule.shortest_split, limit)

    if schedule.balanced:
        wave = most(1, div(schedule.wanted_units, across * tiles_a_token))
        # A few sequences more would make a thin second wave. Long ones are split to fill it.
        wanted = wave * (1 + at_most(wave + 1, tokens) * at_most(3 * tokens, 4 * wave))
        args = {"splits": splits_for(wanted), "wave": wave, "wanted": wanted}
        partials = least(tokens * args["splits"], tokens + wanted)
        return partials * tiles_a_token * across, partials, args
    tiles = spared = tokens * tiles_a_token
    if problem.mixed:  # However the tokens are shared out: see scheduler/varlen.h.j2.
        tiles = div(tokens * problem.group, schedule.block_m) + seqs + 1
        spared = tiles + seqs if problem.query_counts else tiles
    splits = splits_for(div(schedule.wanted_units, most(tiles * across, 1)))
    args = {"tiles": spared}
    if schedule.gathered_rows:
        for_decode = ceil_div(4 * schedule.wanted_units, most(seqs, 1)) * at_most(tokens, seqs)
        splits = most(splits, splits_for(for_decode))
        args["gathers"] = at_most(schedule.wanted_units, seqs * splits)  # If enough units remain.
    return spared * across * splits, tokens * splits, args | {"splits": splits}


def attention(
    choose: Callable[[Problem, Target], Config], call: Call, target: Target
) -> Iterator[Launch]:
    problem, tokens = problem_of(call), call["q"].shape[0]
    config = choose(problem, target)
    schedule, constants = config.schedule, {"problem": problem, "config": config}

    units, partials, args = _cuts(call, problem, schedule)
    is_split = at_most(2, args["splits"])
    partials *= problem.heads * is_split
    outputs = {
        **{name: call[name] for name in ("sinks", "out", "lse")},
        "partials": temporary("f32", partials, round_up(problem.value_size, 8)),
        "partial_lses": temporary("f32", partials),
        "split_ranges": temporary("i32", tokens, 2) if schedule.balanced else None,
        "splits": args["splits"],
    }
    if schedule.persistent:
        blocks, claimed = least(units, schedule.wanted_units), {"claimed": temporary("i32", 1)}
        more = 1 - at_most(units, schedule.wanted_units)
        yield Launch("attention/scheduler/reset.cc.j2", 1, claimed, writes=("claimed",), when=more)
        units, args = blocks, args | claimed | {"all_units": units, "blocks": blocks}
    yield Launch(
        config.template,
        units=units,
        args=_inputs(call, problem) | args | outputs,
        writes=("out", "lse", "partials", "partial_lses", "split_ranges", "claimed"),
        constants=constants | config.entry,
        faults={
            fault: bad_index(call.op, name, expected)
            for name, (fault, expected) in _FAULTS.items()
            if call[name]
        },
        team=config.team,
        scratch=config.scratch,
        form="prefill and mixed batches" if problem.mixed else "decode",
    )
    yield Launch(
        "attention/epilogue/merge.cc.j2",
        units=tokens * problem.heads,
        args=outputs,
        writes=("out", "lse"),
        constants=constants,
        work=8 * problem.value_size,
        team=team_for(problem.value_size),
        scratch=4 * MOST_SPLITS,
        brief=True,
        when=is_split,
        form="merge, where too few sequences make it split their keys",
    )
