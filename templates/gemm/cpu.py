"""Launches the CPU's vector kernel."""

from collections.abc import Iterator
from typing import Any

from kernmill.runtime.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import at_most, ceil_div, round_up

_BLOCK = 32  # Columns of K in a block of the weight's layout. Activations are padded to it.
_LONGEST_SPAN = 1024
_TILE_ROWS = 96
_PIECE = 512  # Columns of packed codes that all rows meet before the next.
_DECODED_BYTES = 24 << 10  # A decoded piece of a strip, which has to stay in L1.


def _span(product: Product) -> int:
    """The columns that are summed before a scale is applied. The last span may have fewer."""
    weight, blocks = product.weight, ceil_div(product.k, _BLOCK)
    if isinstance(weight, Packed) and weight.type.groups > 1:
        group = weight.type.group_size
        return max(n for n in range(_BLOCK, _LONGEST_SPAN + 1, _BLOCK) if group % n == 0)
    return _BLOCK * ceil_div(blocks, ceil_div(product.k, _LONGEST_SPAN))


def _operand_dtype(product: Product, target: Target) -> str:
    """What the activations are when they are multiplied."""
    if product.act_quant:
        return "i8" if product.bits == 4 or "i8" in target.dot_products else "i16"
    dtype, weight = product.x.dtype, product.weight
    native = not isinstance(weight, Packed) and weight.dtype == dtype in target.dot_products
    return dtype if native else "f32"


def _prepare(product: Product, dtype: str, constants: dict[str, Any]) -> Launch:
    rows, padded = product.x.rows, constants["padded"]
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(dtype, rows, round_up(padded, 128) + 64)
    terms = temporary("f32", rows, ceil_div(padded, constants["span"]), 2)
    return Launch(
        "gemm/cpu_prepare.cc.j2",
        units=rows,
        args={"x": product.x, "values": values, "terms": terms if product.act_quant else None},
        writes=("values", "terms"),
        constants={**constants, "n": 0, "fanout": 0},
        work=product.k,
    )


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    weight, n, k = product.weight, product.n, product.k
    packed, dtype = isinstance(weight, Packed), _operand_dtype(product, target)
    constants = {
        **product.constants(_span(product)),
        "padded": round_up(k, _BLOCK),
        "symmetric": not isinstance(weight, Packed) or weight.type.symmetric,
    }
    activations: dict[str, Any] = {"x": product.x}
    if dtype != product.x.dtype or k % _BLOCK:
        yield (preparation := _prepare(product, dtype, constants))
        activations = {"x": preparation.args["values"], "terms": preparation.args["terms"]}

    strip = min(max(target.lanes * target.vector_registers // 8, PANEL), round_up(n, PANEL))
    few_rows = target.vector_registers // (4 if packed else 2)
    tile_rows, columns = _TILE_ROWS, strip
    if not packed and not product.groups:  # A router has few columns to share out.
        tile_rows = few_rows if n <= PANEL else _TILE_ROWS
        columns = strip - (strip - PANEL) * at_most(product.out.rows, few_rows)
    depth = _DECODED_BYTES // (4 * strip * _BLOCK) * _BLOCK
    yield Launch(
        "gemm/cpu.cc.j2",
        units=product.tiles(tile_rows) * ceil_div(n, columns),
        args=activations | product.args() | {"columns": columns},
        writes=("out",),
        constants={
            **constants,
            "tile_rows": tile_rows,
            "few_rows": few_rows,
            "strip": strip,
            "piece": _PIECE,
            "decoded_depth": depth,
        },
        work=PANEL * k * max(product.bits, 16) // 16,
        scratch=4 * strip * (tile_rows + depth),
        form="integer dot products" if product.act_quant else "GEMV for a few rows, else GEMM",
    )


METHOD = Method(_launches, lambda rows, experts: _TILE_ROWS)
