"""Launches the CPU's vector kernel."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.symbolic import ceil_div, round_up

_TILE_ROWS, _TILE_COLUMNS = 96, 64
_DECODED_DEPTH = 256  # A decoded panel, 16 floats wide, takes half of a 32 KiB L1 cache.
_PADDING = 32


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    span = product.span(_PADDING, longest=128)
    # Bytes times bytes can overflow the 16-bit sums, so 8-bit weights multiply as 16-bit numbers.
    dtype = "f32" if not product.act_quant else "i8" if product.bits == 4 else "i16"
    preparation, activations = product.prepare(dtype, _PADDING, span)
    yield preparation
    yield Launch(
        "gemm/cpu.cc.j2",
        units=product.tiles(_TILE_ROWS) * ceil_div(product.n, _TILE_COLUMNS),
        args=activations | product.args(),
        writes=("out",),
        constants={
            **product.constants(span),
            "padded": round_up(product.k, _PADDING),
            "tile_rows": _TILE_ROWS,
            "tile_columns": _TILE_COLUMNS,
            "decoded_depth": _DECODED_DEPTH,
        },
        work=_TILE_COLUMNS * product.k * product.bits // 16,
        scratch=4 * (_TILE_ROWS * _TILE_COLUMNS + 16 * _DECODED_DEPTH),
        form="integer dot products" if product.act_quant else "GEMV for a few rows, else GEMM",
    )


METHOD = Method(_launches, lambda rows, experts: _TILE_ROWS)
