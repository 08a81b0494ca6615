"""Turns a call of attention and a kernel's config into launches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates import kv_cache
from kernmill.templates.attention import scheduler, variants
from kernmill.templates.attention.config import MOST_SPLITS, Config, Problem
from kernmill.templates.attention.scheduler import Bounds
from kernmill.templates.kernel import SMS, Call, Launch, bad_index
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import at_most, ceil_div, least, round_up

_Args = dict[str, Any]
_Choose = Callable[[Problem, Target], Config]
_OPTIONAL: tuple[str, ...]
_OPTIONAL = ("block_table", "table_rows", "query_counts", "first_key", "k_new", "sinks", "lse")
_OPTIONAL += ("shared_prefix",)
_INPUTS = ("q", "k_cache", "v_cache", "v_new", "seq_lens", "query_start", *_OPTIONAL)
_SCRATCH = "partials", "softmaxes", "counters", "merges", "merge_count", "claimed"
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
    given: _Args = {name: call[name] is not None for name in _OPTIONAL}
    compiled = filter(None, (call["score_mod"], call["mask_mod"]))
    return Problem(
        value_size=call["out"].shape[2],
        mixed=call["query_start"] is not None,
        cache_dtype=cache.dtype,
        layout=layout,
        dtype=call["q"].dtype,
        hooks=(*(variant.hook() for variant in variants.chosen(call.args, sizes)), *compiled),
        top_left=bool(call["top_left"]),
        act_quant=call["act_quant"] is not None,
        **sizes | given,
    )


def _inputs(call: Call, problem: Problem) -> _Args:
    """In every layout, a cache is indexed by block, offset and head to where a row starts."""
    of_variants = (n for n, each in variants.arguments(call.op).items() if not each.is_constant)
    of_hooks = (name for hook in problem.hooks for name in hook.args)
    names = *_INPUTS, "prefix_out", "prefix_lse", *of_variants, *of_hooks
    args = {name: call[name] for name in names}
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


def attention(choose: _Choose, call: Call, target: Target) -> Iterator[Launch]:
    """A shared prefix is read once, as in Ye et al., "Cascade Inference" (2024).

    A first pass takes all tokens as the queries of one sequence, which is that prefix. The second
    starts each row from the result, and takes the rest of its keys.
    """
    problem = problem_of(call)
    if problem.can_cascade:
        (tokens, heads, size), lens = call["out"].shape, call["seq_lens"]
        out = replace(temporary("f32", tokens, heads, round_up(size, 8)), shape=call["out"].shape)
        results = {"out": out, "lse": temporary("f32", tokens, heads)}
        args = {**call.args, **results, "seq_lens": replace(lens, shape=(least(lens.shape[0], 1),))}
        first = replace(call, args=args | dict.fromkeys(("query_start", "first_key", "sinks")))
        hooks = tuple(replace(hook, kv_end="") for hook in problem.hooks)
        prefix = replace(problem_of(first), mixed=True, hooks=hooks, cascade="prefix")
        yield from _pass(choose, first, prefix, target)
        call = replace(call, args={**call.args, **{f"prefix_{n}": v for n, v in results.items()}})
        problem = replace(problem, cascade="rest")
    yield from _pass(choose, call, problem, target)


def _pass(choose: _Choose, call: Call, problem: Problem, target: Target) -> Iterator[Launch]:
    config, on_cpu = choose(problem, target), target.device == "cpu"
    form = "prefill and mixed batches" if problem.mixed else "decode"
    bounds = (scheduler.even if on_cpu else scheduler.balanced)(call, problem, config)
    is_split = at_most(2, bounds.args["splits"])
    partials = bounds.partials * problem.heads * is_split
    outputs = {
        **{name: call[name] for name in ("sinks", "out", "lse")},
        "partials": temporary("f32", partials, round_up(problem.value_size, 8)),
        "softmaxes": temporary("f32", partials, 2, 2),  # Two copies: see merge_inline.h.j2.
    }
    args = _inputs(call, problem) | bounds.args | outputs
    if config.schedule.merge_threads:
        args["counters"] = temporary("i64", partials)
    if problem.is_surveyed:
        survey = scheduler.survey(call, problem, config, *((64, 1) if on_cpu else (8 * SMS, 4)))
        args |= survey.args
    units = bounds.units
    if config.schedule.persistent:
        units = least(units, config.schedule.wanted_units)
    main = Launch(
        config.template,
        units=units,
        args=args | {"blocks": None if on_cpu else units},
        writes=("out", "lse", *_SCRATCH),
        constants={"problem": problem, "config": config} | config.entry,
        faults={
            fault: bad_index(call.op, name, expected)
            for name, (fault, expected) in _FAULTS.items()
            if call[name]
        }
        | {fault: message for hook in problem.hooks for fault, message in hook.faults},
        team=config.team,
        scratch=config.scratch,
        form="the shared prefix" if problem.cascade == "prefix" else form,
    )
    if problem.is_surveyed:
        yield replace(
            main,
            template="attention/scheduler/survey.cc.j2",
            units=survey.units,
            writes=(*main.writes, "cells"),
            constants={"problem": problem, "config": config, "is_survey": True, "uneven": True},
            team=128,
            scratch=0,
            brief=True,
            form="survey, of which tiles the mask hides",
        )
    if not on_cpu:
        yield replace(
            main,
            template="attention/scheduler/plan.cc.j2",
            units=1,
            writes=(*main.writes, "items", "item_count"),
            constants={"problem": problem, "config": config},
            team=256,
            scratch=0,
            brief=True,
            when=bounds.args["is_planned"],
            form="plan, of which block takes which keys",
        )
    yield main
    yield Launch(
        writes=("out", "lse"),
        constants={"problem": problem, "resident": 4},  # With registers for many loads at once.
        brief=True,
        when=is_split * (1 - bounds.args.get("merges_inline", 0)),
        form="merge, where keys are split",
        **(_cpu_merge if on_cpu else _gpu_merge)(call, problem, bounds, outputs),
    )


def _cpu_merge(call: Call, problem: Problem, bounds: Bounds, outputs: _Args) -> _Args:
    return {
        "template": "attention/epilogue/merge_cpu.cc.j2",
        "units": call["q"].shape[0] * problem.heads,
        "args": outputs | {"splits": bounds.args["splits"]},
        "work": 8 * problem.value_size,
        "scratch": 4 * MOST_SPLITS,
    }


def _gpu_merge(call: Call, problem: Problem, bounds: Bounds, outputs: _Args) -> _Args:
    team, lanes = 128, least(ceil_div(bounds.args["splits"], 2), 16)
    cells = call["q"].shape[0] * problem.heads * ceil_div(problem.value_size, 8)
    blocks = ceil_div(least(cells * lanes, 4 * team * SMS), team)
    lists = {name: bounds.args[name] for name in ("merges", "merge_count")}
    return {
        "template": "attention/epilogue/merge_gpu.cc.j2",
        "units": blocks,
        "args": outputs | lists | {"blocks": blocks},
        "team": team,
    }
