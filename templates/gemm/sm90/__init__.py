"""Launches Hopper's wgmma kernel, and for few rows the mma.sync GEMV."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from kernmill.targets import Target
from kernmill.templates.gemm import epilogue, gpu, gpu_operands, mma
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import Activations
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.gemm.sm90 import heuristics
from kernmill.templates.gemm.sm90.heuristics import Tile
from kernmill.templates.kernel import SMS, Launch, hopper
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size, at_most, div, least, mod, most, round_up

_FEW_ROWS = (MRange(0, 8, 8), MRange(8, 16, 16))
_ENDS = (16, 64, 128, 192, 256, 384, 512, 768, 1024, 2048)
_MORE_ROWS = (*itertools.starmap(MRange, itertools.pairwise(_ENDS)), MRange(_ENDS[-1], None))
_MORE_ROWS_AN_EXPERT = (MRange(16, 48, 64), MRange(48, None, 128))
_MOST_STAGES = 12


def _unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from gpu_operands.unmet(problem, target)
    if problem.out.dtype != (dtype := gpu_operands.float_view(problem).dtype):
        yield f"needs a result of {dtype}, like x, not {problem.out.dtype}"
    if isinstance(problem.weight, View) and problem.k % 8:
        yield f"needs a dense weight's K to be a multiple of 8, not {problem.k}"


def _descriptors(problem: Problem, x: Activations) -> int:
    """How many tensors TMA reads."""
    arrays = len(gpu_operands.per_block(problem) + gpu_operands.per_group(problem))
    return 1 + max(arrays, 1) + ("act_scales" in x.args)


def _shared_memory(problem: Problem, tile: Tile, x: Activations, target: Target) -> tuple[int, int]:
    """The stages that fit, and the bytes of `Shared` with them."""
    panels, blocks = tile.columns // 16, 2 if gpu_operands.byte_mode(problem) else 1
    sizes = [blocks * panels * array.bytes for array in gpu_operands.per_block(problem)]
    sizes = sizes or [128 * tile.columns]
    sizes += [panels * array.bytes for array in gpu_operands.per_group(problem)]
    sizes += [128 * tile.rows, (4 * tile.rows + 16) * ("act_scales" in x.args)]
    stage = round_up(sum(round_up(size, 128) for size in sizes), 1024)
    results = 2 * tile.rows * tile.columns if tile.splits == 1 else 0
    terms = (16 * ("terms" in x.args) + 8 * bool(problem.x_zero)) * tile.rows
    rest = round_up(results + terms + 128 * _descriptors(problem, x) + 256, 1024)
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


def _gemm(buckets: list[Bucket], tile: Tile, x: Activations, target: Target) -> Iterator[Launch]:
    problem, when = buckets[0].problem, sum(bucket.when for bucket in buckets)
    stages, smem = _shared_memory(problem, tile, x, target)
    clusters = most(1, div(SMS, tile.cluster))
    blocks = least(problem.tiles(tile.rows) * tile.across(problem.n), clusters * tile.cluster)
    descriptors = temporary("u8", (_descriptors(problem, x) * blocks + 1) * 128 * when)
    partials = temporary("f32", problem.out.rows * when, tile.splits, round_up(problem.n, 8))
    args = x.args | problem.args() | {"descriptors": descriptors, "blocks": blocks}
    constants = {
        "block_m": tile.rows,
        "mma_tiles": tile.bands,
        "splits": tile.splits,
        "stages": stages,
        "descriptors": _descriptors(problem, x),
        "spare_registers": 40 if gpu_operands.byte_mode(problem) == "fp8" else 56,
        "resident": 1,
        "looks_ahead": True,
    }
    split = f", split-K by {tile.splits}" * (tile.splits > 1)
    sizes = "; ".join(bucket.sizes for bucket in buckets)
    yield Launch(
        "gemm/sm90/wgmma.cc.j2",
        units=blocks,
        args=args | ({"out": None, "partials": partials} if split else {}),
        writes=("out", "partials", "descriptors"),
        constants=x.constants | constants,
        team=128 * (tile.multipliers + 1),
        cluster=tile.cluster,
        scratch=smem,
        when=when,
        form=f"wgmma, {tile.rows} x {tile.columns}{split}, for {sizes}",
    )
    if split:
        yield epilogue.reduce_split_k(problem, partials, when, tile.splits)


def _as_matrix(problem: Problem, x: Activations, when: Size) -> Activations:
    """x with its rows in the order of the tiles, and evenly spaced as TMA needs."""
    view, constants = problem.x, x.constants
    pitch, sizes, strides = view.strides[-2], view.shape, view.strides
    pairs = [(strides[i], sizes[i + 1] * strides[i + 1]) for i in range(len(sizes) - 2)]
    even = math.prod(at_most(has, due) * at_most(due, has) for has, due in pairs)
    fits = 0 if problem.groups and problem.groups.fanout else even * at_most(mod(pitch, 8), 0)
    args: dict[str, Any] = {"x": replace(view, shape=(view.rows, problem.k), strides=(pitch, 1))}
    if fits == 1:
        return Activations((), args, constants)
    launch, gathered = gpu_operands.gather(problem, when * (1 - fits))
    args = gathered if fits == 0 else args | {"gathered": gathered["x"]}
    return Activations((launch,), args, constants)


def _ranges(problem: Problem) -> tuple[Sequence[MRange], Sequence[MRange]]:
    """The GEMV's, and wgmma's."""
    if problem.groups:
        return mma.FEW_ROWS_AN_EXPERT, _MORE_ROWS_AN_EXPERT
    if gpu_operands.is_sparse(problem):  # mma.sp takes x in small pieces, which are slow to load.
        return _FEW_ROWS[:1], (_MORE_ROWS[0]._replace(low=_FEW_ROWS[1].low), *_MORE_ROWS[1:])
    return _FEW_ROWS, _MORE_ROWS


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    x = gpu_operands.activations(problem, target)
    yield from x.preparation
    few, more = _ranges(problem)
    yield from mma.gemvs(gpu.buckets(problem, few), x, target)
    buckets = list(gpu.buckets(problem, more))
    if buckets and not problem.act_quant:
        x = _as_matrix(problem, x, when=Bucket(problem, buckets[0].range._replace(high=None)).when)
        yield from x.preparation
    for tile, served in _by_tile(buckets, target).items():
        yield from _gemm(served, tile, x, target)


BACKEND = Backend(
    _launches, partial(gpu.block_m, mma.FEW_ROWS_AN_EXPERT + _MORE_ROWS_AN_EXPERT), _unmet
)
