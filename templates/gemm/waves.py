"""Launches the mma skeletons on AMD's waves, whose instructions take 16 rows of x at a time."""

import itertools
from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import gpu, gpu_operands, mma
from kernmill.templates.gemm.gpu import Form, Range
from kernmill.templates.gemm.gpu_operands import STEP, Activations
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.symbolic import ceil_div

_RANGES = Range(0, 32, 16), Range(32, None, 64)
_RANGES_AN_EXPERT = Range(0, 16, 16), Range(16, None, 64)
_GEMM = mma.Gemm(team=256, stages=2, stored_rows=16, padding=8)  # Three blocks fit 64 KiB.


def _gemv(form: Form, x: Activations, target: Target) -> Launch:
    """Two panels share their loads of x, if that leaves enough blocks. Fewer get more waves."""
    product, twins = form.product, target.warp // 32
    blocks = ceil_div(product.n, 16 * twins) * min(form.experts, 8)
    panels = 2 if product.bits < 16 and blocks >= 4 * target.processors else 1
    depth = 1 if "wmma_whole_rows" in target.instructions else 2  # A step of x takes 32 registers.
    waves = min(8 if blocks < 4 * target.processors else 4, ceil_div(product.k, depth * STEP))
    rule = mma.Gemv(panels, waves * twins, depth)
    others = itertools.product((1, 2), (2 * twins, 4 * twins, 8 * twins), (1, 2))
    problem = form.problem("GEMV")
    shape = tuning.choose(problem, rule, map(mma.Gemv._make, others), tokens=form.tokens)
    return mma.gemv_launch(form, x, shape, {"looks_ahead": False, "is_narrow": False}, twins)


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    x = gpu_operands.activations(product, target)
    yield from x.preparation
    x = x._replace(constants=x.constants | {"uses_fragments": True})
    few, more = _RANGES_AN_EXPERT if product.groups else _RANGES
    yield from (_gemv(form, x, target) for form in gpu.forms(product, [few]))
    # Operands that hold whole rows take twice the registers.
    shape = _GEMM._replace(panels=1 if "wmma_whole_rows" in target.instructions else 2)
    for form in gpu.forms(product, [more]):
        yield from mma.gemm(form, x, shape, target)


METHOD = Method(_launches, partial(gpu.tile_rows, _RANGES_AN_EXPERT), gpu_operands.unmet)
