"""The host's half of the schedulers. It knows only sizes, so it gives bounds and room."""

from dataclasses import dataclass
from typing import Any

from kernmill.templates import policy
from kernmill.templates.attention.config import Config, Problem
from kernmill.templates.kernel import Call
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most, round_up

_ITEM_WORDS = 12
_FEW_ROWS = 32  # With no more in a sequence, memory is the limit.
_SPAN = 256  # The keys that a byte of the survey covers: see survey.cc.j2.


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


def _most_keys(call: Call, problem: Problem) -> Size:
    table = call["block_table"]
    return (table.shape[1] if table else call["k_cache"].shape[0]) * problem.block_size


def _splits(call: Call, problem: Problem, config: Config, wanted: Size) -> Size:
    keys, schedule = _most_keys(call, problem), config.schedule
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
    schedule, tokens, seqs = config.schedule, call["q"].shape[0], call["seq_lens"].shape[0]
    tiles, slots = _tiles(call, problem, schedule.block_m), schedule.wanted_units
    splits = _splits(call, problem, config, wanted=slots)
    split_items = ceil_div(schedule.most_waves * slots, problem.kv_heads)
    split_items = least(split_items, tiles * splits) * at_most(2, splits)
    # Without a plan there is one wave. Only where memory is the limit may much of it stay idle.
    # The tiles of a lone sequence are alike, and need less room to even out.
    wave, rows, busy = div(slots, problem.kv_heads), tokens * problem.group, tiles
    if problem.mixed:  # Without padding.
        busy = tiles - 2 + ceil_div(rows, schedule.block_m) - div(rows, schedule.block_m)
    spare = least(seqs + 1, 3) if problem.mixed or schedule.persistent else 1
    if not problem.is_wide:
        spare = most(1, spare * at_most(_FEW_ROWS * seqs + 1, rows))
    fits = at_most(spare * busy, wave) * at_most(tiles, config.team)
    is_planned = 1 - fits * at_most(1, wave)
    # A launch merges sooner than a block, but it costs time even where no keys are split.
    seldom_splits = at_most(wave + 1, 3 * busy) * int(schedule.merge_threads > 0)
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
        "merges_inline": seldom_splits * int(not problem.is_wide),
    }
    return Bounds(items * problem.kv_heads, partials, args)


def survey(call: Call, problem: Problem, config: Config, teams: Size, takers: int) -> Bounds:
    """For survey.cc.j2, with units for about so many teams, of `takers` warps each."""
    tiles, sets = _tiles(call, problem, config.schedule.block_m), config.survey_sets(problem)
    keys = _most_keys(call, problem) + call["q"].shape[0] * int(problem.k_new)
    parts = most(1, least(div(teams, most(tiles * sets, 1)), ceil_div(keys, _SPAN * takers)))
    cells = temporary("u8", tiles, sets, round_up(div(keys, _SPAN) + 1, 8))
    return Bounds(tiles * sets * parts, 0, {"cells": cells, "parts": parts})
