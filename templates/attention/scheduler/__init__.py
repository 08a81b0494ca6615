"""The host's half of the schedulers. It knows only sizes, so it gives bounds and room."""

from dataclasses import dataclass
from typing import Any

from kernmill.templates import policy
from kernmill.templates.attention.config import Config, Problem
from kernmill.templates.kernel import Call
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most

_ITEM_WORDS = 12


@dataclass(frozen=True)
class Bounds:
    units: Size
    partials: Size  # Of all tokens' splits, for one head.
    args: dict[str, Any]  # The scheduler's. "splits" is the most that a sequence gets.


def _tiles(call: Call, problem: Problem, block_m: int) -> Size:
    """However the tokens are shared out among the sequences and padding."""
    tokens, seqs = call["q"].shape[0], call["seq_lens"].shape[0]
    if not problem.mixed:
        return tokens * ceil_div(problem.group, block_m)
    return div(tokens * problem.group, block_m) + seqs * (1 + problem.query_counts) + 1


def _splits(call: Call, problem: Problem, config: Config, wanted: Size) -> Size:
    table, schedule = call["block_table"], config.schedule
    keys = (table.shape[1] if table else call["k_cache"].shape[0]) * problem.block_size
    return policy.kv_splits(wanted, keys, schedule.shortest_split, schedule.most_splits)


def even(call: Call, problem: Problem, config: Config) -> Bounds:
    """For even.h.j2."""
    schedule, tokens, seqs = config.schedule, call["q"].shape[0], call["seq_lens"].shape[0]
    head_sets = problem.kv_heads // schedule.heads_together
    tiles = _tiles(call, problem, schedule.block_m)
    busy = (tiles - seqs * int(problem.query_counts)) * head_sets
    wanted = div(schedule.wanted_units, most(busy, 1))
    if schedule.gathered_rows:
        for_decode = ceil_div(4 * schedule.wanted_units, most(seqs, 1)) * at_most(tokens, seqs)
        wanted = most(wanted, for_decode)
    splits = _splits(call, problem, config, wanted)
    args = {"tiles": tiles, "splits": splits}
    if schedule.gathered_rows:
        args["gathers"] = at_most(schedule.wanted_units, seqs * splits)  # If enough units remain.
    return Bounds(tiles * head_sets * splits, tokens * splits, args)


def balanced(call: Call, problem: Problem, config: Config) -> Bounds:
    """For balanced.h.j2 and plan.cc.j2."""
    schedule, tokens = config.schedule, call["q"].shape[0]
    tiles, slots = _tiles(call, problem, schedule.block_m), schedule.wanted_units
    splits = _splits(call, problem, config, wanted=slots)
    split_items = ceil_div(schedule.most_waves * slots, problem.kv_heads)
    split_items = least(split_items, tiles * splits) * at_most(2, splits)
    # Without a plan there is one wave. Only where memory is the limit may much of it stay idle.
    wave, spare = div(slots, problem.kv_heads), 3 if problem.mixed or schedule.persistent else 1
    fits = at_most(spare * (tiles - int(problem.mixed)), least(wave, spare * (config.team - 1)))
    is_planned = 1 - fits * at_most(1, wave)
    items = tiles + split_items
    partials = div((split_items + tiles * (1 - is_planned)) * schedule.block_m, problem.group)
    if not schedule.persistent:
        items = least(items, tiles + wave + is_planned * split_items)
    args = {
        **{name: temporary("i32", 1) for name in ("item_count", "merge_count", "claimed")},
        "items": temporary("i32", most(items, 1), _ITEM_WORDS),
        "merges": temporary("i32", most(least(partials, tokens), 1), 4),
        "slots": slots,
        "splits": splits,
        "split_items": split_items,
        "is_planned": is_planned,
    }
    return Bounds(items * problem.kv_heads, partials, args)
