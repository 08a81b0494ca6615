"""Which tile Hopper's GEMM takes. The figures are nanoseconds, fitted to sweeps on an H100."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm.config import MmaOperands
from kernmill.templates.gemm.gpu import Bucket, Card, MRange, cards
from kernmill.templates.symbolic import Size, ceil_div, most, round_up

# The rule looks at narrower ranges of M than `kernmill tune` does.
_ENDS = (32, 48, 96, 160, 224, 320, 448, 640, 896, 1152, 1280, 1536, 1792, 2560, 3072, 4096)
_MULTICAST_ROWS = 2048  # With fewer, a cluster's blocks lose more by waiting for each other.
_TO_START, _DRAM_BYTES = 1800, 3100  # The latter in a nanosecond.


class Tile(NamedTuple):
    """Tuning files hold the names of these fields."""

    rows: int  # The most that a tile has.
    multipliers: int  # Consumer warpgroups,
    bands: int  # each with so many MMA tiles of 64 columns.
    cluster: int
    splits: int  # The most equal parts into which stream-K cuts a tile.

    @property
    def columns(self) -> int:
        return 64 * self.multipliers * self.bands

    @property
    def block_m(self) -> int:
        """Stages of 96 rows are worth a kernel, since so short a K block needs many in flight."""
        return 96 if self.rows == 96 else round_up(self.rows, 64)

    @property
    def kernel(self) -> tuple[int, ...]:
        """Tiles that agree in this differ only in their arguments."""
        return self.block_m, self.multipliers, self.bands, self.cluster, self.splits > 1

    def height(self, m: Size) -> Size:
        """The tiles of a call are equally tall."""
        return 16 * most(1, ceil_div(m, 16 * most(1, ceil_div(m, self.rows))))


class Model(NamedTuple):
    """The time that a problem takes."""

    n: int
    k: int
    experts: int  # Or 0.
    mma: MmaOperands
    halves: int

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, 128 if self.mma.narrow else 64)

    def k_block(self, tile: Tile, height: int) -> float:
        """About the slowest of the tensor cores, the loads, their latency and decoding."""
        mma = self.mma
        area = tile.columns * (1.8 * tile.block_m if mma.block_scaled else height)
        weight = tile.columns * (mma.bits / 16 if mma.decoded else 1)  # In rows of 128 bytes.
        loads = height / tile.cluster + weight
        decoding = mma.decoded * (68 + tile.columns + 0.0065 * area)
        decoding *= 0.9 if tile.multipliers > 2 else 1  # More warps fill each other's pauses.
        stages = (1800 - tile.block_m * tile.columns / 64) // (tile.block_m + weight)
        latency = 675 / (max(stages, 4 if self.k_blocks >= 48 else 3) - 1)
        limits = 0.0114 * area, 0.355 * loads, decoding, latency
        return sum(limit**4 for limit in limits) ** 0.25 + 0.52 * loads

    @staticmethod
    def fixup(tile: Tile, height: int, splits: int) -> float:
        return (splits > 1) * (415 + height * tile.columns * (0.172 + 0.031 * splits))

    def best_splits(self, tile: Tile) -> int:
        whole = self.k_blocks * self.k_block(tile, tile.rows)
        return min(range(1, 9), key=lambda n: whole / n + self.fixup(tile, tile.rows, n))

    def stream_k(self, tile: Tile) -> policy.StreamK:
        stagger = math.ceil(self.fixup(tile, tile.rows, 2) / self.k_block(tile, tile.rows))
        if not 0 < self.mma.bits < 8:  # Less of the weight is then shared in L2.
            stagger += self.k_blocks // 6
        return policy.StreamK.of(self.k_blocks, tile.splits, stagger, grouped=self.experts > 0)

    def time(self, tile: Tile, m: int, sms: int) -> float:
        height, workers, matrices = tile.height(m), sms // tile.cluster, max(self.experts, 1)
        tiles = matrices * ceil_div(m, tile.rows) * ceil_div(self.n, tile.columns * tile.cluster)
        waves, left = divmod(tiles, workers)
        sharers = self.stream_k(tile).workers(left, workers) if tile.splits > 1 else left
        share = left / sharers if left else 0
        if left and sharers % left:
            share *= 1.1 if self.mma.decoded else 1.55
        elif sharers > left and m > 4 * tile.rows and not self.mma.bits:
            share *= 1.2  # Its blocks drift apart, and the slowest sets the time.
        # Idle SMs leave their power and bandwidth to the others.
        mainloops = (
            (0.81 * (waves + share) + 0.19 * tiles / workers)
            * self.k_blocks
            * self.k_block(tile, height)
        )
        reading = matrices * self.n * self.k * (self.mma.bits or 16) / 8 / _DRAM_BYTES
        epilogues = ceil_div(tiles, workers) * 1370 + 0.078 * height * tile.columns
        fixup = self.fixup(tile, height, ceil_div(sharers, max(left, 1)))
        start = _TO_START - 780 * (m <= tile.rows)  # It then triggers the next kernel early.
        total = start + (mainloops**6 + reading**6) ** (1 / 6) + epilogues + fixup
        return total * (1.01 if tile.splits > 1 and self.mma.narrow else 1)  # Its mere code costs.

    def tiles(self, block_m: int = 0) -> Iterator[Tile]:
        """All that fit a thread's registers. fp8 doubles the accumulators; decoding takes some."""
        shapes = [(1, 1), (2, 1), (2, 2)] + [(3, 1)] * (not self.mma.bits and not self.experts)
        shapes += [(4, 1), (3, 2)] * (self.mma.bits == 4 and block_m == 64)
        for rows, (multipliers, bands), cluster in itertools.product(
            [block_m] if block_m else range(32, 257, 32), shapes, (1, 2)
        ):
            tile = Tile(rows, multipliers, bands, cluster, 1)
            tallest = 128 if self.mma.narrow == "fp8" else 192 if multipliers == 3 else 256
            fits = tile.block_m <= tallest and tile.block_m * bands <= 256
            if fits and (not self.mma.block_scaled or rows in (64, 64 * multipliers)):
                splits = {1, 2, 3, 4, self.best_splits(tile)}
                asked = (tile._replace(splits=count) for count in sorted(splits))
                yield from (each for each in asked if self.stream_k(each).splits == each.splits)


def _suits(model: Model, rows: MRange, tile: Tile) -> bool:
    """Whether the rule considers it. The others never won a sweep, whatever the model says."""
    mma = model.mma
    multicasts = rows.block_m == 256 if model.experts else rows.low >= _MULTICAST_ROWS
    if tile.cluster != 1 + multicasts or tile.splits not in (1, model.best_splits(tile)):
        return False
    if mma.block_scaled and tile.columns < model.halves * tile.block_m:  # Two scales in one wgmma.
        return False
    if model.experts:  # Dense weights are bound by DRAM until the tiles are tall.
        return mma.bits > 0 or tile.bands == 1 or rows.high is None
    if rows.low >= _MULTICAST_ROWS or not rows.high:
        return (tile.rows, tile.columns) == ((128, 256) if mma.narrow == "fp8" else (256, 128))
    height = tile.height(rows.high)
    if tile.block_m not in (
        round_up(height, 32),
        round_up(height, 64),
    ):  # It would waste its stages.
        return False
    if mma.block_scaled:
        return True
    if mma.decoded:  # Nothing fills a lone warpgroup's pauses.
        return tile.multipliers > 1 or 64 < tile.block_m <= 128
    return tile.block_m > 64 or tile.bands == 1


@cache
def _times(model: Model, rows: MRange, sms: int) -> dict[Tile, float]:
    """For each tile that suits, the geometric mean over some counts of rows."""
    low, high = (rows.low, rows.high) if rows.high else (2 * rows.low, 4 * rows.low)
    samples = [rows.typical * 5 // 4] if model.experts else [(low + high) // 2, high]
    return {
        tile: statistics.geometric_mean(model.time(tile, m, sms) for m in samples)
        for tile in model.tiles(rows.block_m)
        if _suits(model, rows, tile)
    }


@cache
def _ranked(model: Model, block_m: int, m: int, sms: int) -> list[Tile]:
    """The fastest first."""
    return sorted(model.tiles(block_m), key=lambda tile: model.time(tile, m, sms))


def _rules(model: Model, ranges: Sequence[MRange], sms: int, taken: list[Tile]) -> list[Tile]:
    """Beside the tiles already `taken`, another launch must pay, and another kernel more so."""
    rules = []
    for rows in reversed(ranges):
        costs, kernels = {}, {tile.kernel for tile in taken}
        for tile, time in _times(model, rows, sms).items():
            novelty = 0 if tile in taken else 0.3 if tile.kernel in kernels else 1
            costs[tile] = time + novelty * (0.02 * time + (500 if rows.low >= 128 else 100))
        rules.append(min(costs, key=costs.__getitem__))
        taken.append(rules[-1])
    return rules[::-1]


def _narrower(rows: MRange) -> list[MRange]:
    inside = [end for end in _ENDS if rows.low < end < (rows.high or math.inf) and not rows.block_m]
    ends = zip([rows.low, *inside], [*inside, rows.high], strict=True)
    return [rows._replace(low=low, high=high) for low, high in ends]


def choose(
    model: Model, buckets: Sequence[Bucket], target: Target
) -> dict[Card, dict[MRange, Tile]]:
    """On each card, a tile for each range of M. A tuned one serves every card."""
    parts = {
        bucket: [r for r in _narrower(bucket.range) if bucket._replace(range=r).when != 0]
        for bucket in buckets
    }
    ranges, taken = [*itertools.chain(*parts.values())], list[Tile]()
    chosen = {
        card: dict(zip(ranges, _rules(model, ranges, card.sms, taken), strict=True))
        for card in cards(target)
    }
    largest, *_ = chosen.values()
    for bucket, own in parts.items():
        tiles = _ranked(model, bucket.range.block_m, own[-1].typical, target.processors)
        key, rule, likely = bucket.tuning_key("wgmma"), largest[own[-1]], tiles[:24]
        if (tile := tuning.choose(key, rule, likely, tokens=bucket.tokens, unlikely=tiles)) != rule:
            for of_card in chosen.values():
                of_card |= dict.fromkeys(own, tile)
    return chosen
