"""Launches the GPU's mma.sync kernels."""

from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates import policy
from kernmill.templates.gemm import gpu, gpu_operands, scheduler
from kernmill.templates.gemm.config import MmaConfig, Schedule
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Operands
from kernmill.templates.gemm.mma import fp4, gemv
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import SMS, Launch
from kernmill.templates.symbolic import ceil_div

_MOST_SPLITS, _SHORTEST_SPLIT = 8, 8  # Of K. The latter counts blocks.


_GEMM = MmaConfig(warps=4, panels=2, stages=3, stored_rows=64, padding=32)


def _ranges(grouped: bool) -> tuple[MRange, ...]:
    """The GEMV's, and last the GEMM's."""
    limit = policy.gemv_rows(grouped=grouped)
    return *gemv.ranges(grouped, limit), MRange(limit, None, _GEMM.block_m)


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
    elif target.device == "cuda" and operands.mma.bits == 4 and not problem.act_quant:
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
    *few, more = _ranges(bool(problem.groups))
    by_gemv = list(gpu.buckets(problem, few))
    if fp4.applies(problem, target):
        operands = fp4.prepare(problem)
    else:
        operands = gpu_operands.prepare(problem, target, 1 - gemv.quantizing(by_gemv, target))
    yield from operands.preparation
    yield from gemv.launches(by_gemv, operands, target)
    for bucket in gpu.buckets(problem, [more]):
        yield gemm(bucket, operands, _GEMM, target)


BACKEND = Backend(
    _launches, partial(gpu.block_m, _ranges(True)), _unmet, arranges=fp4.applies, has_gating=True
)
