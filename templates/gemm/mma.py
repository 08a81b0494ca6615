"""Launches the GPU's mma.sync kernels."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import fp4, gpu, gpu_operands
from kernmill.templates.gemm.gpu import Card, Form, Range
from kernmill.templates.gemm.gpu_operands import STEP, Activations
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import SMS, Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, div, least, most, round_up

_FEW_ROWS = (Range(0, 8, 8), Range(8, 32, 16))
FEW_ROWS_AN_EXPERT = (Range(0, 4, 8), Range(4, 16, 16))
_MORE_ROWS, _MORE_ROWS_AN_EXPERT = Range(32, None, 64), Range(16, None, 64)
_MOST_SPLITS, _SHORTEST_SPLIT = 8, 512  # Of K.


class Gemv(NamedTuple):
    panels: int  # Of 16 columns. More of them share each load of x, but leave fewer blocks.
    warps: int
    depth: int


class Gemm(NamedTuple):
    team: int
    stages: int
    stored_rows: int  # At a time.
    padding: int  # The most 16-bit columns by which the rows of a stage are padded.
    panels: int = 2  # Of 16 columns, for each warp.

    @property
    def columns(self) -> int:
        return self.team // 2 * self.panels


_GEMM = Gemm(128, 3, 64, 32)


def _blocks_a_processor(form: Form, sms: int, panels: int) -> int:
    """At least, for a grouped product: one token may meet as few as eight experts."""
    return ceil_div(ceil_div(form.product.n, 16 * panels) * min(form.experts, 8), sms)


def _is_narrow(form: Form, shape: Gemv) -> bool:
    return form.product.bits < 4 and shape.depth > 1 and form.range.tile_rows == 8


def _words(product: Product) -> int:
    """About how many of a lane's registers the codes of a step take."""
    if not isinstance(product.weight, Packed):
        return product.bits
    if product.act_quant in fp4.MODES:
        return 18  # Two blocks, with their scales.
    return 8 if product.weight.type.sparse else product.weight.type.low_bits


def _margin(product: Product, shape: Gemv, target: Target) -> int:
    """Registers for what is more than codes of 4 or 8 bits and scales. Hopper's rule was timed."""
    if "wgmma" in target.instructions:
        return 0
    others = len(gpu_operands.per_group(product)[1:]) + (product.bits % 4 > 0)
    return 2 * others * shape.depth * shape.panels + 8 * (others > 0)


def _room(form: Form, shape: Gemv, target: Target) -> int:
    """The blocks that a multiprocessor's registers hold, by an estimate of a thread's needs."""
    octets, codes = form.range.tile_rows // 8, shape.panels * _words(form.product)
    rest = (1 if _is_narrow(form, shape) else shape.depth) * (2 * shape.panels + 8 * octets)
    rest += _margin(form.product, shape, target)
    registers = round_up(44 + shape.depth * codes + rest + 4 * shape.panels * octets, 8)
    return 4 * (512 // registers) // shape.warps


def _gemv_rule(form: Form, target: Target, sms: int) -> Gemv:
    """As many warps as let all blocks run at once, since a second wave would be a thin one."""
    product, per_processor = form.product, partial(_blocks_a_processor, form, sms)
    # Two panels share their loads of x, unless that leaves the processors unevenly loaded.
    panels = 2 if 2 * per_processor(2) <= 1.15 * per_processor(1) else 1
    is_light = product.bits == 8 and form.range.tile_rows == 8 and not product.groups
    if gpu_operands.is_sparse(product):
        rule = Gemv(panels, 8, 2)
    elif product.bits == 16 or is_light:  # Loading x is a small part of the work.
        rule = Gemv(1, 8, 2)
    else:
        sizes = [(16, 2)] * (product.bits < 4) + [(16, 1), (8, 2), (8, 1), (4, 2), (4, 1)]
        shapes = (Gemv(panels, *size) for size in sizes + [(2, 2)] * (product.bits < 8))
        fitting = (each for each in shapes if _room(form, each, target) >= per_processor(panels))
        rule = next(fitting, Gemv(panels, 4, 1))
    return rule._replace(warps=min(rule.warps, ceil_div(product.k, STEP * rule.depth)))


def _gemv_scratch(form: Form, shape: Gemv) -> int:
    return 4 * shape.warps * form.range.tile_rows * (16 * shape.panels + 4)


def _gemv_shapes(form: Form, target: Target) -> Iterator[tuple[Gemv, Card]]:
    """A tuned shape serves every card."""
    product = form.product
    others = (
        Gemv(panels, warps, depth)
        for panels, warps, depth in itertools.product((1, 2, 4), (2, 4, 8, 16), (1, 2))
        if panels * depth * product.bits <= 64
        if _room(form, Gemv(panels, warps, depth), target)
        if _gemv_scratch(form, Gemv(panels, warps, depth)) <= target.shared_bytes
    )
    rule = _gemv_rule(form, target, target.processors)
    shape = tuning.choose(form.problem("GEMV"), rule, others, tokens=form.tokens)
    for card in gpu.cards(target):
        yield _gemv_rule(form, target, card.sms) if shape == rule else shape, card


def gemvs(forms: Iterable[Form], x: Activations, target: Target) -> Iterator[Launch]:
    for form in forms:
        for shape, cards in gpu.by_choice(_gemv_shapes(form, target)).items():
            yield _gemv(form._replace(cards=cards), x, shape, target)


def _gemv(form: Form, x: Activations, shape: Gemv, target: Target) -> Launch:
    product, blocks = form.product, _blocks_a_processor(form, form.cards[0].sms, shape.panels)
    prefetches = product.bits < 16 and not product.groups and blocks * shape.warps <= 16
    prefetches &= "bulk_prefetch" in target.instructions and not fp4.applies(product, target)
    constants = {
        "resident": max(1, min(blocks, _room(form, shape, target))),
        "looks_ahead": prefetches,
        "is_narrow": _is_narrow(form, shape),
    }
    return gemv_launch(form, x, shape, constants)


def gemv_launch(
    form: Form, x: Activations, shape: Gemv, constants: Mapping[str, Any], twins: int = 1
) -> Launch:
    product, tile_rows = form.product, form.range.tile_rows
    return Launch(
        "gemm/mma_gemv.cc.j2",
        units=product.tiles(tile_rows) * ceil_div(product.n, 16 * shape.panels * twins),
        args=x.args | product.args(),
        writes=("out",),
        constants={**x.constants, **constants, **shape._asdict(), "tile_rows": tile_rows},
        team=32 * shape.warps,
        scratch=_gemv_scratch(form, shape),
        when=form.when,
        form=f"GEMV for {form.sizes}",
    )


def _splits(product: Product, tiles: Size, columns: int, target: Target) -> Size:
    """Of K, to give each multiprocessor two blocks. Beside wgmma, this GEMM has only odd cases."""
    possible = min(_MOST_SPLITS, product.k // _SHORTEST_SPLIT)
    if product.groups or "wgmma" in target.instructions or possible < 2:
        return 1
    if ceil_div(product.n, columns) > target.processors:
        return 1
    return most(1, least(div(2 * SMS, most(tiles, 1)), possible))


def gemm(form: Form, x: Activations, shape: Gemm, target: Target) -> Iterator[Launch]:
    product, tile_rows = form.product, form.range.tile_rows
    tiles = product.tiles(tile_rows) * ceil_div(product.n, shape.columns)
    splits = _splits(product, tiles, shape.columns, target)
    is_split = at_most(2, splits) * form.when
    sizes = product.out.rows * is_split, splits, round_up(product.n, 8)
    parts = None if is_split == 0 else temporary("f32", *sizes)
    staged = shape.stages * tile_rows * 2 * (STEP + shape.padding)
    constants = x.constants | {"tile_rows": tile_rows} | shape._asdict()
    if target.device == "cuda" and constants["span"] < STEP:  # Sums for two spans would spill.
        constants["is_fine"] = True
    yield Launch(
        "gemm/mma_gemm.cc.j2",
        units=tiles * splits,
        args=x.args | product.args() | {"parts": parts},
        writes=("out", "parts"),
        constants=constants,
        team=shape.team,
        scratch=max(staged, 4 * shape.stored_rows * (shape.columns + 4)),
        when=form.when,
        form=f"GEMM for {form.sizes}",
    )
    if parts:
        yield gpu.sum_parts(product, parts, is_split, bias=product.bias)


def _unmet(product: Product, target: Target) -> Iterator[str]:
    if not fp4.applies(product, target):
        yield from gpu_operands.unmet(product, target)


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    in_fp4 = fp4.applies(product, target)
    x = fp4.activations(product) if in_fp4 else gpu_operands.activations(product, target)
    yield from x.preparation
    few = FEW_ROWS_AN_EXPERT if product.groups else _FEW_ROWS
    yield from gemvs(gpu.forms(product, few), x, target)
    more = _MORE_ROWS_AN_EXPERT if product.groups else _MORE_ROWS
    for form in gpu.forms(product, [more]):
        yield from gemm(form, x, _GEMM, target)


METHOD = Method(
    _launches,
    partial(gpu.tile_rows, (*FEW_ROWS_AN_EXPERT, _MORE_ROWS_AN_EXPERT)),
    _unmet,
    arranges=fp4.applies,
)
