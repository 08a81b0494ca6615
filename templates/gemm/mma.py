"""Launches the GPU's mma.sync kernels."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import gpu, gpu_operands
from kernmill.templates.gemm.gpu import Form, Range
from kernmill.templates.gemm.gpu_operands import STEP, Activations
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import ceil_div, round_up

_FEW_ROWS = (Range(0, 8, 8), Range(8, 32, 16))
FEW_ROWS_AN_EXPERT = (Range(0, 4, 8), Range(4, 16, 16))
_MORE_ROWS, _MORE_ROWS_AN_EXPERT = Range(32, None, 64), Range(16, None, 64)
_TILE_COLUMNS, _STAGES = 128, 3


class Gemv(NamedTuple):
    panels: int  # Of 16 columns. More of them share each load of x, but leave fewer blocks.
    warps: int
    depth: int


def _blocks_a_processor(form: Form, target: Target, panels: int) -> int:
    """At least, for a grouped product: one token may meet as few as eight experts."""
    return ceil_div(ceil_div(form.product.n, 16 * panels) * min(form.experts, 8), target.processors)


def _is_narrow(form: Form, shape: Gemv) -> bool:
    return form.product.bits < 4 and shape.depth > 1 and form.range.tile_rows == 8


def _words(product: Product) -> int:
    """About how many of a lane's registers the codes of a step take."""
    if not isinstance(product.weight, Packed):
        return product.bits
    return 8 if product.weight.type.sparse else product.weight.type.low_bits


def _room(form: Form, shape: Gemv) -> int:
    """The blocks that a multiprocessor's registers hold, by an estimate of a thread's needs."""
    octets, codes = form.range.tile_rows // 8, shape.panels * _words(form.product)
    rest = (1 if _is_narrow(form, shape) else shape.depth) * (2 * shape.panels + 8 * octets)
    registers = round_up(44 + shape.depth * codes + rest + 4 * shape.panels * octets, 8)
    return 4 * (512 // registers) // shape.warps


def _gemv_rule(form: Form, target: Target) -> Gemv:
    """As many warps as let all blocks run at once, since a second wave would be a thin one."""
    product, per_processor = form.product, partial(_blocks_a_processor, form, target)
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
        fitting = (shape for shape in shapes if _room(form, shape) >= per_processor(panels))
        rule = next(fitting, Gemv(panels, 4, 1))
    return rule._replace(warps=min(rule.warps, ceil_div(product.k, STEP * rule.depth)))


def gemv(form: Form, x: Activations, target: Target) -> Launch:
    product, tile_rows = form.product, form.range.tile_rows
    others = (
        Gemv(panels, warps, depth)
        for panels, warps, depth in itertools.product((1, 2, 4), (2, 4, 8, 16), (1, 2))
        if panels * depth * product.bits <= 64
        if _room(form, Gemv(panels, warps, depth))
    )
    rule = _gemv_rule(form, target)
    shape = tuning.choose(form.problem("GEMV"), rule, others, tokens=form.tokens)
    columns, blocks = 16 * shape.panels, _blocks_a_processor(form, target, shape.panels)
    prefetches = product.bits < 16 and not product.groups and blocks * shape.warps <= 16
    constants = {
        "tile_rows": tile_rows,
        "resident": max(1, min(blocks, _room(form, shape))),
        "looks_ahead": prefetches,
        "is_narrow": _is_narrow(form, shape),
    }
    return Launch(
        "gemm/mma_gemv.cc.j2",
        units=product.tiles(tile_rows) * ceil_div(product.n, columns),
        args=x.args | product.args(),
        writes=("out",),
        constants=x.constants | constants | shape._asdict(),
        team=32 * shape.warps,
        scratch=4 * shape.warps * tile_rows * (columns + 4),
        when=form.when,
        form=f"GEMV for {form.sizes}",
    )


def _gemm(form: Form, x: Activations) -> Launch:
    product, tile_rows = form.product, form.range.tile_rows
    return Launch(
        "gemm/mma_gemm.cc.j2",
        units=product.tiles(tile_rows) * ceil_div(product.n, _TILE_COLUMNS),
        args=x.args | product.args(),
        writes=("out",),
        constants=x.constants | {"tile_rows": tile_rows, "stages": _STAGES},
        team=_TILE_COLUMNS,
        scratch=tile_rows * max(_STAGES * 2 * (STEP + 32), 4 * (_TILE_COLUMNS + 4)),
        when=form.when,
        form=f"GEMM for {form.sizes}",
    )


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    x = gpu_operands.activations(product)
    yield from x.preparation
    few = FEW_ROWS_AN_EXPERT if product.groups else _FEW_ROWS
    yield from (gemv(form, x, target) for form in gpu.forms(product, few))
    more = _MORE_ROWS_AN_EXPERT if product.groups else _MORE_ROWS
    yield from (_gemm(form, x) for form in gpu.forms(product, [more]))


METHOD = Method(
    _launches,
    partial(gpu.tile_rows, (*FEW_ROWS_AN_EXPERT, _MORE_ROWS_AN_EXPERT)),
    gpu_operands.unmet,
)
