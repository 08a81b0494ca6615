"""Launches Hopper's wgmma kernel, and for few rows the mma.sync GEMV."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from kernmill.targets import Target
from kernmill.templates import policy
from kernmill.templates.gemm import gpu, gpu_operands, mma, scheduler
from kernmill.templates.gemm.config import MmaOperands, Schedule, WgmmaConfig
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import Operands
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.gemm.sm90 import heuristics
from kernmill.templates.gemm.sm90.heuristics import Tile
from kernmill.templates.kernel import SMS, Launch, hopper
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size, at_most, div, least, mod, most, round_up

_ENDS = (0, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, None)
_RANGES = tuple(itertools.starmap(MRange, itertools.pairwise(_ENDS)))
_RANGES_AN_EXPERT = (MRange(0, 48, 64), MRange(48, None, 128))
_MOST_STAGES = 12


def _unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from gpu_operands.unmet(problem, target)
    if problem.out.dtype != (dtype := gpu_operands.float_view(problem).dtype):
        yield f"needs a result of {dtype}, like x, not {problem.out.dtype}"
    if isinstance(problem.weight, View) and problem.k % 8:
        yield f"needs a dense weight's K to be a multiple of 8, not {problem.k}"


def _descriptors(mma: MmaOperands) -> int:
    """How many tensors TMA reads."""
    return 1 + max(len(mma.per_block + mma.per_group), 1) + mma.block_scaled


def _shared_memory(operands: Operands, tile: Tile, target: Target) -> tuple[int, int]:
    """The stages that fit, and the bytes of `Shared` with them."""
    mma, hook = operands.mma, operands.gemm.hook
    panels, blocks = tile.columns // 16, 2 if mma.narrow else 1
    sizes = [blocks * panels * array.bytes for array in mma.per_block] or [128 * tile.columns]
    sizes += [panels * array.bytes for array in mma.per_group]
    sizes += [128 * tile.rows, (4 * tile.rows + 16) * mma.block_scaled]
    stage = round_up(sum(round_up(size, 128) for size in sizes), 1024)
    rest = 2 * tile.rows * tile.columns if tile.splits == 1 else 0
    rest += max(4 * len(hook.by("row")), 1) * tile.rows
    rest += max(4 * len(hook.by("column")), 1) * tile.columns
    rest = round_up(rest + 128 * _descriptors(mma) + 256, 1024)
    stages = min(_MOST_STAGES, (target.shared_bytes - rest) // stage)
    return stages, stages * stage + rest


def _by_tile(buckets: list[Bucket], target: Target) -> dict[Tile, list[Bucket]]:
    """Buckets that take the same tile share a launch, and neighbouring ranges become one."""
    runs = []
    for card, tiles in heuristics.choose(buckets, target).items():
        for tile, group in itertools.groupby(zip(buckets, tiles, strict=True), itemgetter(1)):
            ranges = [bucket.range for bucket, _ in group]
            runs.append(((tile, ranges[0]._replace(high=ranges[-1].high)), card))
    found: dict[Tile, list[Bucket]] = {}
    for (tile, rows), cards in gpu.by_choice(runs).items():
        found.setdefault(tile, []).append(Bucket(buckets[0].problem, rows, cards))
    return found


def _gemm(
    buckets: list[Bucket], tile: Tile, operands: Operands, target: Target
) -> Iterator[Launch]:
    problem, when = buckets[0].problem, sum(bucket.when for bucket in buckets)
    stages, smem = _shared_memory(operands, tile, target)
    config = WgmmaConfig(
        tile.rows,
        tile.multipliers,
        tile.bands,
        stages,
        descriptors=_descriptors(operands.mma),
        producer_registers=40 if operands.mma.narrow == "fp8" else 56,
        gathers_strided_x="gathered" in operands.x,
    )
    raster_group = 1 if problem.groups else 2048 // tile.rows
    schedule = Schedule(raster_group, tile.cluster, persistent=True, may_split=tile.splits > 1)
    clusters = most(1, div(SMS, tile.cluster))
    blocks = least(problem.tiles(tile.rows) * tile.across(problem.n), clusters * tile.cluster)
    sizes = problem.out.rows * when, tile.splits, round_up(problem.n, 8)
    partials = temporary(operands.mma.acc, *sizes) if schedule.may_split else None
    args = {
        "descriptors": temporary("u8", (config.descriptors * blocks + 1) * 128 * when),
        "blocks": blocks,
        "splits": tile.splits,
        "partials": partials,
    }
    split = f", split-K by {tile.splits}" * schedule.may_split
    served = "; ".join(bucket.sizes for bucket in buckets)
    yield Launch(
        "gemm/sm90/wgmma.cc.j2",
        units=blocks,
        args=operands.args(problem, tile.rows) | args,
        writes=("out", "partials", "descriptors"),
        constants=operands.constants(
            config=config, schedule=schedule, resident=1, looks_ahead=True
        ),
        team=128 * (config.consumers + 1),
        cluster=tile.cluster,
        scratch=smem,
        when=when,
        form=f"wgmma, {tile.rows} x {tile.columns}{split}, for {served}",
    )
    if partials:
        yield scheduler.reduce_split_k(operands.gemm, partials, problem.out, when)


def _as_matrix(problem: Problem, operands: Operands, when: Size) -> Operands:
    """x with its rows in the order of the tiles, and evenly spaced as TMA needs."""
    view = problem.x
    pitch, sizes, strides = view.strides[-2], view.shape, view.strides
    pairs = [(strides[i], sizes[i + 1] * strides[i + 1]) for i in range(len(sizes) - 2)]
    even = math.prod(at_most(has, due) * at_most(due, has) for has, due in pairs)
    fits = 0 if problem.fanout else even * at_most(mod(pitch, 8), 0)
    x = {"x": replace(view, shape=(view.rows, problem.k), strides=(pitch, 1))}
    if fits == 1:
        return operands._replace(preparation=(), x=x)
    launch, gathered = gpu_operands.gather(problem, when * (1 - fits))
    x = gathered if fits == 0 else x | {"gathered": gathered["x"]}
    return operands._replace(preparation=(launch,), x=x)


def _ranges(grouped: bool, sparse: bool = False) -> tuple[Sequence[MRange], Sequence[MRange]]:
    """The GEMV's, and wgmma's."""
    limit = policy.gemv_rows(grouped=grouped, wgmma=True, sparse=sparse)
    more = _RANGES_AN_EXPERT if grouped else _RANGES
    return mma.gemv_ranges(grouped, limit), gpu.above(limit, more)


def _block_m(rows: Size, experts: int) -> Size:
    return gpu.block_m([*itertools.chain(*_ranges(True))], rows, experts)


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    operands = gpu_operands.prepare(problem, target)
    yield from operands.preparation
    few, more = _ranges(bool(problem.groups), operands.mma.sparse)
    yield from mma.gemvs(gpu.buckets(problem, few), operands, target)
    buckets = list(gpu.buckets(problem, more))
    if buckets and not problem.act_quant:
        when = Bucket(problem, buckets[0].range._replace(high=None)).when
        operands = _as_matrix(problem, operands, when)
        yield from operands.preparation
    for tile, served in _by_tile(buckets, target).items():
        yield from _gemm(served, tile, operands, target)


BACKEND = Backend(_launches, _block_m, _unmet)
