"""Launches Hopper's wgmma kernel, and for few rows the mma.sync GEMV."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm import gpu, gpu_operands, scheduler
from kernmill.templates.gemm.config import Schedule
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import Operands
from kernmill.templates.gemm.mma import gemv
from kernmill.templates.gemm.problem import Backend, Problem, Stack
from kernmill.templates.gemm.sm90 import heuristics, resources
from kernmill.templates.gemm.sm90.heuristics import Model, Tile
from kernmill.templates.kernel import SMS, Launch, hopper
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, mod, most

_ENDS = (0, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, None)
_RANGES = tuple(itertools.starmap(MRange, itertools.pairwise(_ENDS)))
_WORTH_ORDERING = 4096  # From this N on, a pass that sorts x costs little beside the GEMM.
# An expert's ranges that tuning files may name.
_ONCE_TUNED = ("GEMV", 0, 4), ("GEMV", 4, 16), ("wgmma", 16, 48), ("wgmma", 48, None)


def _unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from gpu_operands.unmet(problem, target)
    if problem.out.dtype != (dtype := gpu_operands.float_view(problem).dtype):
        yield f"needs a result of {dtype}, like x, not {problem.out.dtype}"
    if isinstance(problem.weight, View) and problem.k % 8:
        yield f"needs a dense weight's K to be a multiple of 8, not {problem.k}"


def _ranges(stack: Stack | None, sparse: bool = False) -> tuple[Sequence[MRange], Sequence[MRange]]:
    """The GEMV's, and wgmma's."""
    if not stack:
        limit = policy.gemv_rows(grouped=False, wgmma=True, sparse=sparse)
        return gemv.ranges(False, limit), gpu.above(limit, _RANGES)
    shortest = min(weight.shape[-1] for weight in stack.weights)
    bits = {weight.type.bits if isinstance(weight, Packed) else 16 for weight in stack.weights}
    limit = policy.routed_gemv_rows(stack.experts, shortest, max(bits)) if stack.routed else 16
    tallest = 256 if stack.weights[0].shape[-2] >= _WORTH_ORDERING and 8 not in bits else 128
    more = [MRange(limit, 32, 64), MRange(32, 96, 128), MRange(96, None, tallest)]
    if (
        bits == {16} and tallest == 128
    ):  # Memory still sets the pace, so one tile must hold an expert.
        more[2:] = MRange(96, 176, 192), MRange(176, None, tallest)
    return gemv.ranges(True, limit), more


def _block_m(rows: Size, stack: Stack) -> Size:
    return gpu.block_m([*itertools.chain(*_ranges(stack))], rows, stack)


def _by_tile(model: Model, buckets: list[Bucket], target: Target) -> dict[Tile, list[Bucket]]:
    """Buckets that take the same tile share a launch, and neighbouring ranges become one."""
    runs = []
    for card, tiles in heuristics.choose(model, buckets, target).items():
        for tile, group in itertools.groupby(tiles.items(), itemgetter(1)):
            ranges = [rows for rows, _ in group]
            runs.append(((tile, ranges[0]._replace(high=ranges[-1].high)), card))
    found: dict[Tile, list[Bucket]] = {}
    for (tile, rows), cards in gpu.by_choice(runs).items():
        found.setdefault(tile, []).append(Bucket(buckets[0].problem, rows, cards))
    return found


def _when(*served: list[Bucket]) -> Size:
    return sum(bucket.when for buckets in served for bucket in buckets)


def _gathers(problem: Problem, tile: Tile) -> bool:
    """Whether the loader brings tokens to their experts. Multicast needs them sorted beforehand."""
    return problem.fanout > 0 and tile.cluster == 1


def _has_fixup(tile: Tile, tiles: Iterable[Tile]) -> bool:
    """A tall tile loses next to nothing by sharing the kernel of one that splits K."""
    alike = [each for each in tiles if each.kernel[:-1] == tile.kernel[:-1]]
    return any(each.splits > 1 for each in (alike if tile.block_m > 128 else [tile]))


def _gemm(
    model: Model, tiles: dict[Tile, list[Bucket]], tile: Tile, operands: Operands, target: Target
) -> Launch:
    buckets, has_fixup = tiles[tile], _has_fixup(tile, tiles)
    problem, when, stream_k = buckets[0].problem, _when(buckets), model.stream_k(tile)
    config, smem = resources.plan(operands, tile, model, _gathers(problem, tile), target)
    raster_group = (1024 if problem.groups else 2048) // config.block_m
    schedule = Schedule(raster_group, tile.cluster, persistent=True, stream_k=has_fixup)
    height, workers = tile.height(problem.out.rows), most(1, div(SMS, tile.cluster))
    counts = problem.tiles(tile.rows), ceil_div(problem.n, tile.columns * tile.cluster)
    accumulators = operands.mma.acc, config.block_m * tile.columns
    grid = scheduler.grid(schedule, *counts, workers, stream_k, accumulators, when)
    args = {
        "descriptors": temporary("u8", (len(config.descriptors) * (SMS + 1) + 1) * 128 * when),
        "box_rows": max(16, config.block_m // 8) if problem.groups else div(height, tile.cluster),
    }
    split = f", stream-K by up to {stream_k.splits}" * (stream_k.splits > 1)
    served = "; ".join(bucket.sizes for bucket in buckets)
    return Launch(
        "gemm/sm90/wgmma.cc.j2",
        units=grid.blocks,
        args=operands.args(problem, height) | grid.args | args,
        writes=("out", "descriptors", *scheduler.WRITES),
        constants=operands.constants(
            config=config, schedule=schedule, resident=1, looks_ahead=True
        ),
        team=128 * (config.consumers + 1),
        cluster=tile.cluster,
        scratch=smem,
        when=when,
        form=f"wgmma, {tile.rows} x {tile.columns}{split}, for {served}",
    )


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


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    stack = problem.groups.stack if problem.groups else None
    few, more = _ranges(stack, gpu_operands.is_sparse(problem))
    for kernel, low, high in _ONCE_TUNED if stack else ():
        if (low, high) not in (rows[:2] for rows in few):
            tuning.pass_over(Bucket(problem, MRange(low, high)).tuning_key(kernel))
    taken = gpu_operands.mma_operands(problem, target)
    model = Model(problem.n, problem.k, stack.experts if stack else 0, taken, problem.halves)
    by_gemv = list(gpu.buckets(problem, few))
    by_tile = _by_tile(model, list(gpu.buckets(problem, more)), target)
    gathering = {tile: served for tile, served in by_tile.items() if _gathers(problem, tile)}
    ordered = {tile: served for tile, served in by_tile.items() if tile not in gathering}
    gathers = _when(*gathering.values())

    operands = gpu_operands.prepare(problem, target, 1 - gathers - gemv.quantizing(by_gemv, target))
    yield from operands.preparation
    yield from gemv.launches(by_gemv, operands, target)
    if ordered and not problem.act_quant:
        operands = _as_matrix(problem, operands, 1 - gathers - _when(by_gemv))
        yield from operands.preparation
    yield from (_gemm(model, ordered, tile, operands, target) for tile in ordered)

    operands = gpu_operands.prepare(problem, target, gathers, sorts=False)
    yield from operands.preparation
    yield from (_gemm(model, gathering, tile, operands, target) for tile in gathering)


BACKEND = Backend(_launches, _block_m, _unmet, has_gating=True)
