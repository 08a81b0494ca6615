"""Which tile shape Hopper's GEMM takes. The figures are cycles, as measured on an H100."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm.gpu import Bucket, Card, cards
from kernmill.templates.gemm.gpu_operands import BLOCK_K, byte_mode, has_blocks
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import ceil_div, round_up

_TO_START_A_TILE, _TO_LAUNCH = 600, 8000
_FEW_ROWS = 256  # Up to here DRAM is the limit, and a cluster's blocks only wait for each other.
_DRAM_BYTES = 1600  # In a cycle.
_ALONE = 1.2  # A tall tile has few stages, and with one warpgroup nothing fills its pauses.
_CLEARLY = 1.15


class Tile(NamedTuple):
    """Tuning files hold the names of these fields."""

    rows: int  # BLOCK_M
    multipliers: int  # Consumer warpgroups,
    bands: int  # each with so many MMA tiles of 64 columns.
    cluster: int
    splits: int  # Split-K.

    @property
    def columns(self) -> int:
        return 64 * self.multipliers * self.bands

    def across(self, n: int) -> int:
        """How many serve the same rows."""
        return round_up(ceil_div(n, self.columns), self.cluster) * self.splits


def _is_decoded(problem: Problem) -> bool:
    return isinstance(problem.weight, Packed) and not byte_mode(problem)


def choose(buckets: Sequence[Bucket], target: Target) -> dict[Card, list[Tile]]:
    """On each card, a tile for each bucket. A tuned one serves every card."""
    compiled: list[Tile] = []
    chosen = {card: _rules(buckets, card.sms, compiled) for card in cards(target)}
    largest, *_ = chosen.values()
    for number, (bucket, rule) in reversed([*enumerate(zip(buckets, largest, strict=True))]):
        others = _candidates(bucket, target.processors)
        if (
            tile := tuning.choose(bucket.tuning_key("wgmma"), rule, others, tokens=bucket.tokens)
        ) != rule:
            for tiles in chosen.values():
                tiles[number] = tile
    return chosen


def _rules(buckets: Sequence[Bucket], sms: int, compiled: list[Tile]) -> list[Tile]:
    """A tile that is not yet among those to be `compiled` has to be clearly better."""
    rules = []
    for bucket in reversed(buckets):
        suited = [tile for tile in _candidates(bucket, sms) if _suits(bucket, tile)]
        best = min(suited, key=(cycles := partial(_cycles, bucket, sms)))
        kept = [t for t in compiled if t in suited and cycles(t) < _CLEARLY * cycles(best)]
        rules.append(min(kept, key=cycles, default=best))
        compiled.append(rules[-1])
    return rules[::-1]


def _candidates(bucket: Bucket, sms: int) -> list[Tile]:
    """Those that fit a thread's registers: fp8 doubles the accumulators; decoding takes some."""
    problem, typical = bucket.problem, bucket.range.typical
    heights = [bucket.range.block_m] if problem.groups else [64, 128, 192, 256]
    tallest = min(128 if byte_mode(problem) == "fp8" else 256, 2 * typical)
    tiles = (
        Tile(rows, multipliers, bands, cluster, splits)
        for rows in heights
        for multipliers, bands in ((1, 1), (2, 1), (2, 2))
        for cluster, splits in ((2, 1), (2, 2), (1, 1), (1, 2), (1, 3), (1, 4))
        if rows <= tallest and rows * bands <= (128 if _is_decoded(problem) and bands > 1 else 256)
        if rows <= 64 * multipliers or not has_blocks(problem)
    )

    block_k = BLOCK_K * (2 if byte_mode(problem) else 1)
    limit = policy.most_k_splits(problem.k, block_k, grouped=bool(problem.groups))

    def may_split(tile: Tile) -> bool:
        fits = ceil_div(typical, tile.rows) * tile.across(problem.n) <= sms
        return fits and tile.splits <= limit and bucket.range.high is not None

    return [tile for tile in tiles if tile.splits == 1 or may_split(tile)]


def _suits(bucket: Bucket, tile: Tile) -> bool:
    problem = bucket.problem
    if not problem.groups and tile.rows > bucket.range.typical:
        return False
    if problem.groups or bucket.range.typical > _FEW_ROWS:
        return tile.cluster == 2 or tile.splits > 1
    # A larger tile leaves too few stages to hide DRAM, unless its K blocks are slow anyway.
    is_slow = _is_decoded(problem) or byte_mode(problem) == "fp8"
    return tile.cluster == 1 and (is_slow or tile.rows * tile.columns <= 128**2)


def _cycles(bucket: Bucket, sms: int, tile: Tile) -> float:
    """A K block takes as long as the slowest of the tensor cores, L2 and decoding."""
    problem, rows = bucket.problem, bucket.range.typical
    if bucket.range.high is None and not problem.groups:
        rows *= 16  # So many that the last wave does not count.
    decoded, area = _is_decoded(problem), tile.rows * tile.columns
    loading = 3 * (tile.rows / tile.cluster + tile.columns * (problem.bits / 16 if decoded else 1))
    decoding = (150 + 2.4 * tile.columns + 0.7 * tile.rows) * decoded
    reading = (64 + tile.rows) * tile.columns / 64  # Of shared memory.
    step = max(area / 32, loading, decoding) + 0.1 * (loading + reading) + 50
    if tile.multipliers == 1 and tile.rows > 128:
        step *= _ALONE

    steps = ceil_div(problem.k, BLOCK_K * (2 if byte_mode(problem) else 1) * tile.splits)
    tiles = bucket.experts * ceil_div(rows, tile.rows) * tile.across(problem.n)
    total = ceil_div(tiles, sms) * (steps * step + area / 32 + _TO_START_A_TILE)
    total = math.hypot(total, problem.n * problem.k * problem.bits / 8 / _DRAM_BYTES)
    traffic = rows * problem.n * tile.splits / 250
    summing = max(_TO_LAUNCH, traffic) if rows > _FEW_ROWS else _TO_LAUNCH + traffic
    return total + summing * (tile.splits > 1)
