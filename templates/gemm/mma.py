"""Launches the GPU's mma.sync kernels. Every form is in the plan, and the row count picks one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.symbolic import Size, at_most, ceil_div

_STEP = 64  # Columns of K in a block of the weight's layout.
_FEW_ROWS = 16
_TILE_ROWS, _TILE_COLUMNS, _STAGES = 64, 128, 3


def _has_few_rows(rows: Size, experts: int) -> Size:
    return at_most(rows, _FEW_ROWS * experts)


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    span, rows = product.span(_STEP, longest=_STEP), product.out.rows
    activations: dict[str, Any] = {"x": product.x}
    if product.act_quant:
        preparation, activations = product.prepare("i8", _STEP, span)
        yield preparation
    launch = partial(Launch, args=activations | product.args(), writes=("out",))
    constants = {**product.constants(span), "element": product.x.dtype}

    def gemv(tile_rows: int, when: Size, sizes: str) -> Launch:
        depth = {4: 4, 8: 4, 16: 2}[product.bits]
        warps = min(8, ceil_div(product.k, _STEP * depth))
        return launch(
            "gemm/mma_gemv.cc.j2",
            units=product.tiles(tile_rows) * ceil_div(product.n, 16),
            constants={**constants, "tile_rows": tile_rows, "depth": depth},
            team=32 * warps,
            scratch=4 * warps * tile_rows * (16 + 4),
            when=when,
            form=f"GEMV for {sizes}",
        )

    if product.groups:
        few = _has_few_rows(rows, product.weight.shape[0])
        yield gemv(_FEW_ROWS, few, f"up to {_FEW_ROWS} rows an expert")
    else:
        few = at_most(rows, 2 * _FEW_ROWS)
        yield gemv(8, at_most(rows, 8), "up to 8 rows")
        yield gemv(_FEW_ROWS, few - at_most(rows, 8), f"9 to {2 * _FEW_ROWS} rows")
    yield launch(
        "gemm/mma_gemm.cc.j2",
        units=product.tiles(_TILE_ROWS) * ceil_div(product.n, _TILE_COLUMNS),
        constants={**constants, "tile_rows": _TILE_ROWS, "stages": _STAGES},
        team=_TILE_COLUMNS,
        scratch=_TILE_ROWS * max(_STAGES * 2 * (_STEP + 32), 4 * (_TILE_COLUMNS + 4)),
        when=1 - few,
        form="GEMM for more rows",
    )


def _tile_rows(rows: Size, experts: int) -> Size:
    return _TILE_ROWS - (_TILE_ROWS - _FEW_ROWS) * _has_few_rows(rows, experts)


METHOD = Method(_launches, _tile_rows)
