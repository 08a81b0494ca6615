"""Launches Hopper's wgmma kernel, and for few rows the mma.sync GEMV."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import gpu, mma
from kernmill.templates.gemm.gpu import STEP, Activations, Form, Range
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, mod, round_up

_MORE_ROWS = (Range(32, 64), Range(64, 128), Range(128, 256), Range(256, 1024), Range(1024, None))
_MORE_ROWS_AN_EXPERT = (Range(16, 48, 64), Range(48, None, 128))
_MOST_STAGES = 12


class Tile(NamedTuple):
    rows: int
    multipliers: int  # Warpgroups,
    bands: int  # each with so many times 64 columns.
    cluster: int

    @property
    def columns(self) -> int:
        return 64 * self.multipliers * self.bands


def unmet(weight: View | Packed, act_quant: str | None) -> Iterator[str]:
    k = weight.shape[-1]
    if isinstance(weight, View) and k % 8:
        yield f"needs a dense weight's K to be a multiple of 8, not {k}"
    if act_quant and not (gpu.has_one_scale(weight, act_quant) and weight.type.bits == 8):
        yield "needs an 8-bit weight without groups, and K of at most 65536, for act_quant"


def _tiles(form: Form) -> list[Tile]:
    """Those that fit a thread's registers: fp8 has a second set of sums, and decoding operands."""
    product = form.product
    heights = [form.range.tile_rows] if product.groups else [64, 128, 256]
    tallest = 128 if product.act_quant == "fp8" else 256
    return [
        Tile(rows, multipliers, bands, cluster)
        for rows in heights
        for multipliers, bands in ((1, 1), (2, 1), (2, 2))
        for cluster in (2, 1)
        if rows <= min(tallest, 2 * form.range.typical) and rows * bands <= 256
        if not (bands > 1 and _is_decoded(product) and rows > 64)
    ]


def _is_decoded(product: Product) -> bool:
    return isinstance(product.weight, Packed) and not product.act_quant


def _suits(form: Form, tile: Tile) -> bool:
    """With few rows DRAM is the limit. A cluster then only waits, and large stages are too few."""
    if form.product.groups or form.range.typical > 256:
        return tile.cluster == 2
    is_slower = _is_decoded(form.product) or form.product.act_quant == "fp8"
    return tile.cluster == 1 and (is_slower or tile.rows * tile.columns <= 128**2)


def _cycles(form: Form, target: Target, tile: Tile) -> float:
    """A model of the time for a step of K: the slowest of the tensor cores, L2 and decoding."""
    product = form.product
    across = round_up(ceil_div(product.n, tile.columns), tile.cluster)
    tiles = form.experts * ceil_div(form.range.typical, tile.rows) * across
    share = product.bits / 16 if _is_decoded(product) else 1
    loading = 3 * (tile.rows / tile.cluster + tile.columns * share)
    decoding = 3 * tile.columns * _is_decoded(product)
    reading = (64 + tile.rows) * tile.columns / 64  # Of shared memory.
    step = max(tile.rows * tile.columns / 32, loading, decoding)
    return ceil_div(tiles, target.processors) * (step + 0.1 * (loading + reading) + 50)


def _stage_bytes(product: Product, tile: Tile) -> int:
    if not _is_decoded(product):
        return 128 * (tile.rows + tile.columns)
    per_group = tile.columns * STEP // product.span(STEP, STEP)
    weight = 8 * product.bits * tile.columns + 2 * per_group + round_up(per_group, 128)
    return round_up(128 * tile.rows + weight, 1024)


def _gemm(form: Form, x: Activations, target: Target) -> Launch:
    product, candidates = form.product, _tiles(form)
    rule = min(filter(partial(_suits, form), candidates), key=partial(_cycles, form, target))
    tile = tuning.choose(form.problem("wgmma"), rule, candidates, tokens=form.tokens)
    stage = _stage_bytes(product, tile)
    rest = round_up(tile.rows * (2 * tile.columns + 16) + 1024, 1024)
    stages = min(_MOST_STAGES, (target.shared_bytes - rest) // stage)
    across = round_up(ceil_div(product.n, tile.columns), tile.cluster)
    blocks = least(product.tiles(tile.rows) * across, target.processors // 2 * 2)
    maps = temporary("u8", (4 * blocks + 1) * 128 * form.when)
    constants = {
        "tile_rows": tile.rows,
        "bands": tile.bands,
        "stages": stages,
        "spare_registers": 40 if product.act_quant == "fp8" else 56,
        "resident": 1,
        "looks_ahead": True,
    }
    return Launch(
        "gemm/wgmma.cc.j2",
        units=blocks,
        args=x.args | product.args() | {"maps": maps, "blocks": blocks},
        writes=("out", "maps"),
        constants=x.constants | constants,
        team=128 * (tile.multipliers + 1),
        cluster=tile.cluster,
        scratch=stages * stage + rest,
        when=form.when,
        form=f"wgmma, {tile.rows} x {tile.columns}, for {form.sizes}",
    )


def _as_matrix(product: Product, x: Activations, when: Size) -> Activations:
    """x with its rows in the order of the tiles, and evenly spaced as the copy engine needs."""
    view, constants = product.x, x.constants | {"fanout": 0}
    pitch, sizes, strides = view.strides[-2], view.shape, view.strides
    even = math.prod(
        at_most((strides[i] - sizes[i + 1] * strides[i + 1]) ** 2, 0) for i in range(len(sizes) - 2)
    )
    fits = 0 if product.groups and product.groups.fanout else even * at_most(mod(pitch, 8), 0)
    args: dict[str, Any] = {"x": replace(view, shape=(view.rows, product.k), strides=(pitch, 1))}
    if fits == 1:
        return Activations((), args, constants)
    launch, gathered = gpu.gather(product, when * (1 - fits))
    args = gathered if fits == 0 else args | {"gathered": gathered["x"]}
    return Activations((launch,), args, constants)


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    x = gpu.activations(product)
    yield from x.preparation
    yield from mma.few_rows(product, x, target)
    forms = list(gpu.forms(product, _MORE_ROWS_AN_EXPERT if product.groups else _MORE_ROWS))
    if forms and not product.act_quant:
        x = _as_matrix(product, x, when=sum(form.when for form in forms))
        yield from x.preparation
    yield from (_gemm(form, x, target) for form in forms)


METHOD = Method(_launches, partial(gpu.tile_rows, mma.FEW_ROWS_AN_EXPERT + _MORE_ROWS_AN_EXPERT))
