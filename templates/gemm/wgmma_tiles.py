"""Which tile shape Hopper's product takes. The figures are cycles, as measured on an H100."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm.gpu import Card, Form, cards
from kernmill.templates.gemm.gpu_operands import STEP, byte_mode, has_blocks
from kernmill.templates.gemm.product import Product
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import ceil_div, round_up

_TO_START_A_TILE, _TO_LAUNCH = 600, 8000
_FEW_ROWS = 256  # Up to here DRAM is the limit, and a cluster's blocks only wait for each other.
_DRAM_BYTES = 1600  # In a cycle.
_ALONE = 1.2  # A tall tile has few stages, and with one warpgroup nothing fills its pauses.
_CLEARLY = 1.15


class Tile(NamedTuple):
    rows: int
    multipliers: int  # Warpgroups,
    bands: int  # each with so many times 64 columns.
    cluster: int
    splits: int  # Of K.

    @property
    def columns(self) -> int:
        return 64 * self.multipliers * self.bands

    def across(self, n: int) -> int:
        """How many serve the same rows."""
        return round_up(ceil_div(n, self.columns), self.cluster) * self.splits


def _is_decoded(product: Product) -> bool:
    return isinstance(product.weight, Packed) and not byte_mode(product)


def choose(forms: Sequence[Form], target: Target) -> dict[Card, list[Tile]]:
    """On each card, a tile for each form. A tuned one serves every card."""
    compiled: list[Tile] = []
    chosen = {card: _rules(forms, card.sms, compiled) for card in cards(target)}
    largest, *_ = chosen.values()
    for number, (form, rule) in reversed([*enumerate(zip(forms, largest, strict=True))]):
        others = _candidates(form, target.processors)
        if (tile := tuning.choose(form.problem("wgmma"), rule, others, tokens=form.tokens)) != rule:
            for tiles in chosen.values():
                tiles[number] = tile
    return chosen


def _rules(forms: Sequence[Form], sms: int, compiled: list[Tile]) -> list[Tile]:
    """A tile that is not yet among those to be `compiled` has to be clearly better."""
    rules = []
    for form in reversed(forms):
        suited = [tile for tile in _candidates(form, sms) if _suits(form, tile)]
        best = min(suited, key=(cycles := partial(_cycles, form, sms)))
        kept = [t for t in compiled if t in suited and cycles(t) < _CLEARLY * cycles(best)]
        rules.append(min(kept, key=cycles, default=best))
        compiled.append(rules[-1])
    return rules[::-1]


def _candidates(form: Form, sms: int) -> list[Tile]:
    """Those that fit a thread's registers: fp8 has a second set of sums, and decoding operands."""
    product, typical = form.product, form.range.typical
    heights = [form.range.tile_rows] if product.groups else [64, 128, 192, 256]
    tallest = min(128 if byte_mode(product) == "fp8" else 256, 2 * typical)
    tiles = (
        Tile(rows, multipliers, bands, cluster, splits)
        for rows in heights
        for multipliers, bands in ((1, 1), (2, 1), (2, 2))
        for cluster, splits in ((2, 1), (2, 2), (1, 1), (1, 2), (1, 3), (1, 4))
        if rows <= tallest and rows * bands <= (128 if _is_decoded(product) and bands > 1 else 256)
        if rows <= 64 * multipliers or not has_blocks(product)
    )

    def may_split(tile: Tile) -> bool:
        fits = ceil_div(typical, tile.rows) * tile.across(product.n) <= sms
        return fits and not product.groups and form.range.high is not None

    return [tile for tile in tiles if tile.splits == 1 or may_split(tile)]


def _suits(form: Form, tile: Tile) -> bool:
    product = form.product
    if not product.groups and tile.rows > form.range.typical:
        return False
    if product.groups or form.range.typical > _FEW_ROWS:
        return tile.cluster == 2 or tile.splits > 1
    # A larger tile leaves too few stages to hide DRAM, unless its steps are slow anyway.
    is_slow = _is_decoded(product) or byte_mode(product) == "fp8"
    return tile.cluster == 1 and (is_slow or tile.rows * tile.columns <= 128**2)


def _cycles(form: Form, sms: int, tile: Tile) -> float:
    """A step of K takes as long as the slowest of the tensor cores, L2 and decoding."""
    product, rows = form.product, form.range.typical
    if form.range.high is None and not product.groups:
        rows *= 16  # So many that the last wave does not count.
    decoded, area = _is_decoded(product), tile.rows * tile.columns
    loading = 3 * (tile.rows / tile.cluster + tile.columns * (product.bits / 16 if decoded else 1))
    decoding = (150 + 2.4 * tile.columns + 0.7 * tile.rows) * decoded
    reading = (64 + tile.rows) * tile.columns / 64  # Of shared memory.
    step = max(area / 32, loading, decoding) + 0.1 * (loading + reading) + 50
    if tile.multipliers == 1 and tile.rows > 128:
        step *= _ALONE

    steps = ceil_div(product.k, STEP * (2 if byte_mode(product) else 1) * tile.splits)
    tiles = form.experts * ceil_div(rows, tile.rows) * tile.across(product.n)
    total = ceil_div(tiles, sms) * (steps * step + area / 32 + _TO_START_A_TILE)
    total = math.hypot(total, product.n * product.k * product.bits / 8 / _DRAM_BYTES)
    traffic = rows * product.n * tile.splits / 250
    summing = max(_TO_LAUNCH, traffic) if rows > _FEW_ROWS else _TO_LAUNCH + traffic
    return total + summing * (tile.splits > 1)
