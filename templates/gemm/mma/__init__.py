"""Launches the GPU's mma.sync kernels."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm import gpu, gpu_operands, scheduler
from kernmill.templates.gemm.config import GemvConfig, MmaConfig, Schedule
from kernmill.templates.gemm.gpu import Bucket, Card, MRange
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Operands
from kernmill.templates.gemm.mma import fp4
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import SMS, Launch
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import ceil_div, round_up

_MOST_SPLITS, _SHORTEST_SPLIT = 8, 8  # Of K. The latter counts blocks.


class Gemv(NamedTuple):
    """Tuning files hold the names of these fields."""

    panels: int  # Of 16 columns. More of them share each load of x, but leave fewer blocks.
    warps: int
    depth: int


_GEMM = MmaConfig(warps=4, panels=2, stages=3, stored_rows=64, padding=32)


def gemv_ranges(grouped: bool, limit: int) -> tuple[MRange, ...]:
    low = 4 if grouped else 8  # Some experts get more than the mean.
    return gpu.up_to(limit, (MRange(0, low, 8), MRange(low, None, 16)))


def _ranges(grouped: bool) -> tuple[MRange, ...]:
    """The GEMV's, and last the GEMM's."""
    limit = policy.gemv_rows(grouped=grouped)
    return *gemv_ranges(grouped, limit), MRange(limit, None, _GEMM.block_m)


def _blocks_a_processor(bucket: Bucket, sms: int, panels: int) -> int:
    """At least, for a grouped GEMM: one token may meet as few as eight experts."""
    columns = 16 * panels * bucket.problem.halves
    return ceil_div(ceil_div(bucket.problem.n, columns) * min(bucket.experts, 8), sms)


def _is_narrow(bucket: Bucket, shape: Gemv) -> bool:
    return bucket.problem.bits < 4 and shape.depth > 1 and bucket.range.block_m == 8


def _words(problem: Problem) -> int:
    """About how many of a lane's registers the codes of a K block take."""
    if not isinstance(problem.weight, Packed):
        return problem.bits
    if problem.act_quant in fp4.MODES:
        return 18  # Two blocks, with their scales.
    return 8 if problem.weight.type.sparse else problem.weight.type.low_bits


def _margin(problem: Problem, shape: Gemv, target: Target) -> int:
    """Registers for what is more than codes of 4 or 8 bits and scales. Hopper's rule was timed."""
    if "wgmma" in target.instructions:
        return 0
    others = len(gpu_operands.per_group(problem)[1:]) + (problem.bits % 4 > 0)
    return 2 * others * shape.depth * shape.panels + 8 * (others > 0)


def _room(bucket: Bucket, shape: Gemv, target: Target) -> int:
    """The blocks that a multiprocessor's registers hold, by an estimate of a thread's needs."""
    octets, codes = bucket.range.block_m // 8, shape.panels * _words(bucket.problem)
    rest = (1 if _is_narrow(bucket, shape) else shape.depth) * (2 * shape.panels + 8 * octets)
    rest += _margin(bucket.problem, shape, target)
    registers = round_up(44 + shape.depth * codes + rest + 4 * shape.panels * octets, 8)
    return 4 * (512 // registers) // shape.warps


def _gemv_rule(bucket: Bucket, target: Target, sms: int) -> Gemv:
    """As many warps as let all blocks run at once, since a second wave would be a thin one."""
    problem, per_processor = bucket.problem, partial(_blocks_a_processor, bucket, sms)
    # Two panels share their loads of x, unless that leaves the processors unevenly loaded.
    panels = 2 if 2 * per_processor(2) <= 1.15 * per_processor(1) else 1
    is_light = problem.bits == 8 and bucket.range.block_m == 8 and not problem.groups
    if gpu_operands.is_sparse(problem):
        rule = Gemv(panels, 8, 2)
    elif problem.bits == 16 or is_light:  # Loading x is a small part of the work.
        rule = Gemv(1, 8 * problem.halves, 2)
    else:
        sizes = [(16, 2)] * (problem.bits < 4) + [(16, 1), (8, 2), (8, 1), (4, 2), (4, 1)]
        shapes = (Gemv(panels, *size) for size in sizes + [(2, 2)] * (problem.bits < 8))
        fitting = (each for each in shapes if _room(bucket, each, target) >= per_processor(panels))
        rule = next(fitting, Gemv(panels, 4, 1))
    splits = policy.gemv_k_splits(rule.warps // problem.halves, problem.k, BLOCK_K * rule.depth)
    return rule._replace(warps=splits * problem.halves)


def _across(problem: Problem, shape: Gemv) -> int:
    return problem.halves


def _gemv_smem(bucket: Bucket, shape: Gemv) -> int:
    return 4 * shape.warps * bucket.range.block_m * (16 * shape.panels + 4)


def _gemv_shapes(bucket: Bucket, target: Target) -> Iterator[tuple[Gemv, Card]]:
    """A tuned shape serves every card."""
    problem = bucket.problem
    others = (
        Gemv(panels, warps, depth)
        for panels, warps, depth in itertools.product((1, 2, 4), (2, 4, 8, 16), (1, 2))
        if panels * depth * problem.bits <= 64
        if _room(bucket, Gemv(panels, warps, depth), target)
        if _gemv_smem(bucket, Gemv(panels, warps, depth)) <= target.shared_bytes
    )
    rule = _gemv_rule(bucket, target, target.processors)
    shape = tuning.choose(bucket.tuning_key("GEMV"), rule, others, tokens=bucket.tokens)
    for card in gpu.cards(target):
        yield _gemv_rule(bucket, target, card.sms) if shape == rule else shape, card


def gemvs(buckets: Iterable[Bucket], operands: Operands, target: Target) -> Iterator[Launch]:
    for bucket in buckets:
        for shape, cards in gpu.by_choice(_gemv_shapes(bucket, target)).items():
            yield _gemv(bucket._replace(cards=cards), operands, shape, target)


def _gemv(bucket: Bucket, operands: Operands, shape: Gemv, target: Target) -> Launch:
    problem, blocks = bucket.problem, _blocks_a_processor(bucket, bucket.cards[0].sms, shape.panels)
    prefetches = problem.bits < 16 and not problem.groups and blocks * shape.warps <= 16
    prefetches &= "bulk_prefetch" in target.instructions and not fp4.applies(problem, target)
    sizes = bucket.range.block_m, shape.panels, shape.depth, _across(problem, shape)
    config = GemvConfig(*sizes, _is_narrow(bucket, shape), prefetches)
    resident = max(1, min(blocks, _room(bucket, shape, target)))
    return gemv(bucket, operands, config, shape.warps, resident=resident, looks_ahead=prefetches)


def gemv(
    bucket: Bucket, operands: Operands, config: GemvConfig, warps: int, **entry: int
) -> Launch:
    """`entry` has the variables of the kernel's entry point."""
    problem = bucket.problem
    return Launch(
        "gemm/mma/gemv.cc.j2",
        units=problem.tiles(config.block_m)
        * ceil_div(problem.n, 16 * config.panels * config.across),
        args=operands.args(problem, config.block_m),
        writes=("out",),
        constants=operands.constants(config=config, **entry),
        team=32 * warps,
        scratch=_gemv_smem(bucket, Gemv(config.panels, warps, config.depth)),
        when=bucket.when,
        form=f"GEMV for {bucket.sizes}",
    )


def gemm(bucket: Bucket, operands: Operands, config: MmaConfig, target: Target) -> Launch:
    problem, k_blocks = bucket.problem, ceil_div(operands.gemm.k, BLOCK_K)
    splits = min(_MOST_SPLITS, k_blocks // _SHORTEST_SPLIT)
    splitting = policy.StreamK.of(k_blocks, splits, None, grouped=bool(problem.groups))
    schedule = Schedule(raster_group=16, stream_k=splitting.splits > 1)
    tiles = problem.tiles(config.block_m), ceil_div(problem.n, config.block_n)
    accumulators = operands.mma.acc, config.block_m * config.block_n
    staged = config.stages * config.block_m * 2 * (BLOCK_K + config.padding)
    constants = operands.constants(config=config, schedule=schedule)
    if target.device == "cuda" and (decoder := operands.decoder) and decoder.k_chunk < BLOCK_K:
        constants["decoder"] = decoder._replace(scales_first=True)  # Or accumulators would spill.
    elif target.device == "cuda" and operands.mma.decoded and operands.mma.bits == 4:
        constants["resident"] = 3  # Left alone, the compiler takes a few registers too many for it.
    grid = scheduler.grid(schedule, *tiles, 2 * SMS, splitting, accumulators, bucket.when)
    return Launch(
        "gemm/mma/gemm.cc.j2",
        units=grid.blocks,
        args=operands.args(problem, config.block_m) | grid.args,
        writes=("out", *scheduler.WRITES),
        constants=constants,
        team=32 * config.warps,
        scratch=max(staged, 4 * config.stored_rows * (config.block_n + 4)),
        when=bucket.when,
        form=f"GEMM for {bucket.sizes}",
    )


def _unmet(problem: Problem, target: Target) -> Iterator[str]:
    if not fp4.applies(problem, target):
        yield from gpu_operands.unmet(problem, target)


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    in_fp4 = fp4.applies(problem, target)
    operands = fp4.prepare(problem) if in_fp4 else gpu_operands.prepare(problem, target)
    yield from operands.preparation
    *few, more = _ranges(bool(problem.groups))
    yield from gemvs(gpu.buckets(problem, few), operands, target)
    for bucket in gpu.buckets(problem, [more]):
        yield gemm(bucket, operands, _GEMM, target)


BACKEND = Backend(
    _launches, partial(gpu.block_m, _ranges(True)), _unmet, arranges=fp4.applies, has_gating=True
)
