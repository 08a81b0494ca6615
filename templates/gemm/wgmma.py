"""Launches Hopper's wgmma kernel, and for few rows the mma.sync GEMV."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from kernmill.targets import Target
from kernmill.templates.gemm import gpu, gpu_operands, mma, wgmma_tiles
from kernmill.templates.gemm.gpu import Form, Range
from kernmill.templates.gemm.gpu_operands import Activations
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.gemm.wgmma_tiles import Tile
from kernmill.templates.kernel import SMS, Launch, hopper
from kernmill.templates.operands import View, temporary
from kernmill.templates.symbolic import Size, at_most, div, least, mod, most, round_up

_FEW_ROWS = (Range(0, 8, 8), Range(8, 16, 16))
_ENDS = (16, 64, 128, 192, 256, 384, 512, 768, 1024, 2048)
_MORE_ROWS = (*itertools.starmap(Range, itertools.pairwise(_ENDS)), Range(_ENDS[-1], None))
_MORE_ROWS_AN_EXPERT = (Range(16, 48, 64), Range(48, None, 128))
_MOST_STAGES = 12


def _unmet(product: Product, target: Target) -> Iterator[str]:
    yield from hopper(target)
    yield from gpu_operands.unmet(product, target)
    if product.out.dtype != (dtype := gpu_operands.float_view(product).dtype):
        yield f"needs a result of {dtype}, like x, not {product.out.dtype}"
    if isinstance(product.weight, View) and product.k % 8:
        yield f"needs a dense weight's K to be a multiple of 8, not {product.k}"


def _maps(product: Product, x: Activations) -> int:
    """How many tensors the copy engine reads."""
    arrays = len(gpu_operands.per_block(product) + gpu_operands.per_group(product))
    return 1 + max(arrays, 1) + ("act_scales" in x.args)


def _shared_memory(product: Product, tile: Tile, x: Activations, target: Target) -> tuple[int, int]:
    """The stages that fit, and the bytes of `Shared` with them."""
    panels, blocks = tile.columns // 16, 2 if gpu_operands.byte_mode(product) else 1
    sizes = [blocks * panels * array.bytes for array in gpu_operands.per_block(product)]
    sizes = sizes or [128 * tile.columns]
    sizes += [panels * array.bytes for array in gpu_operands.per_group(product)]
    sizes += [128 * tile.rows, (4 * tile.rows + 16) * ("act_scales" in x.args)]
    stage = round_up(sum(round_up(size, 128) for size in sizes), 1024)
    results = 2 * tile.rows * tile.columns if tile.splits == 1 else 0
    terms = (16 * ("terms" in x.args) + 8 * bool(product.x_zero)) * tile.rows
    rest = round_up(results + terms + 128 * _maps(product, x) + 256, 1024)
    stages = min(_MOST_STAGES, (target.shared_bytes - rest) // stage)
    return stages, stages * stage + rest


def _by_tile(forms: list[Form], target: Target) -> dict[Tile, list[Form]]:
    """Forms that take the same tile share a launch, and neighbouring ranges become one."""
    runs = []
    for card, tiles in wgmma_tiles.choose(forms, target).items():
        for tile, group in itertools.groupby(zip(forms, tiles, strict=True), itemgetter(1)):
            ranges = [form.range for form, _ in group]
            runs.append(((tile, ranges[0]._replace(high=ranges[-1].high)), card))
    found: dict[Tile, list[Form]] = {}
    for (tile, rows), cards in gpu.by_choice(runs).items():
        found.setdefault(tile, []).append(Form(forms[0].product, rows, cards))
    return found


def _gemm(forms: list[Form], tile: Tile, x: Activations, target: Target) -> Iterator[Launch]:
    product, when = forms[0].product, sum(form.when for form in forms)
    stages, scratch = _shared_memory(product, tile, x, target)
    clusters = most(1, div(SMS, tile.cluster))
    blocks = least(product.tiles(tile.rows) * tile.across(product.n), clusters * tile.cluster)
    maps = temporary("u8", (_maps(product, x) * blocks + 1) * 128 * when)
    parts = temporary("f32", product.out.rows * when, tile.splits, round_up(product.n, 8))
    args = x.args | product.args() | {"maps": maps, "blocks": blocks}
    constants = {
        "tile_rows": tile.rows,
        "bands": tile.bands,
        "splits": tile.splits,
        "stages": stages,
        "maps": _maps(product, x),
        "spare_registers": 40 if gpu_operands.byte_mode(product) == "fp8" else 56,
        "resident": 1,
        "looks_ahead": True,
    }
    split = f", K in {tile.splits} parts" * (tile.splits > 1)
    sizes = "; ".join(form.sizes for form in forms)
    yield Launch(
        "gemm/wgmma.cc.j2",
        units=blocks,
        args=args | ({"out": None, "parts": parts} if split else {}),
        writes=("out", "parts", "maps"),
        constants=x.constants | constants,
        team=128 * (tile.multipliers + 1),
        cluster=tile.cluster,
        scratch=scratch,
        when=when,
        form=f"wgmma, {tile.rows} x {tile.columns}{split}, for {sizes}",
    )
    if split:
        yield gpu.sum_parts(product, parts, when, tile.splits)


def _as_matrix(product: Product, x: Activations, when: Size) -> Activations:
    """x with its rows in the order of the tiles, and evenly spaced as the copy engine needs."""
    view, constants = product.x, x.constants
    pitch, sizes, strides = view.strides[-2], view.shape, view.strides
    pairs = [(strides[i], sizes[i + 1] * strides[i + 1]) for i in range(len(sizes) - 2)]
    even = math.prod(at_most(has, due) * at_most(due, has) for has, due in pairs)
    fits = 0 if product.groups and product.groups.fanout else even * at_most(mod(pitch, 8), 0)
    args: dict[str, Any] = {"x": replace(view, shape=(view.rows, product.k), strides=(pitch, 1))}
    if fits == 1:
        return Activations((), args, constants)
    launch, gathered = gpu_operands.gather(product, when * (1 - fits))
    args = gathered if fits == 0 else args | {"gathered": gathered["x"]}
    return Activations((launch,), args, constants)


def _ranges(product: Product) -> tuple[Sequence[Range], Sequence[Range]]:
    """The GEMV's, and wgmma's."""
    if product.groups:
        return mma.FEW_ROWS_AN_EXPERT, _MORE_ROWS_AN_EXPERT
    if gpu_operands.is_sparse(product):  # mma.sp takes x in small pieces, which are slow to load.
        return _FEW_ROWS[:1], (_MORE_ROWS[0]._replace(low=_FEW_ROWS[1].low), *_MORE_ROWS[1:])
    return _FEW_ROWS, _MORE_ROWS


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    x = gpu_operands.activations(product, target)
    yield from x.preparation
    few, more = _ranges(product)
    yield from mma.gemvs(gpu.forms(product, few), x, target)
    forms = list(gpu.forms(product, more))
    if forms and not product.act_quant:
        x = _as_matrix(product, x, when=Form(product, forms[0].range._replace(high=None)).when)
        yield from x.preparation
    for tile, served in _by_tile(forms, target).items():
        yield from _gemm(served, tile, x, target)


METHOD = Method(
    _launches, partial(gpu.tile_rows, mma.FEW_ROWS_AN_EXPERT + _MORE_ROWS_AN_EXPERT), _unmet
)
