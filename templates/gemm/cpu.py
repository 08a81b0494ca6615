"""Launches the CPU's vector kernel."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernmill.runtime.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, most, round_up, symbol

_BLOCK = 32  # Columns of K in a block of the weight's layout. Activations are padded to it.
_LONGEST_SPAN = 1024
_EXPERT_ROWS, _LOWEST_TILE = 96, 16
_PIECE_KIB = 24


class Tile(NamedTuple):
    rows: int
    kib: int  # Of a piece of the weight, which stays in L1 while all the rows meet it.


def _tile(product: Product) -> Tile:
    # Decoding a weight to floats pays off over many rows.
    rule, rows = Tile(96 if product.act_quant == "int8" else 264, _PIECE_KIB), [48, 96, 264]
    if product.groups:  # The sort has cut the rows up already.
        rule, rows = rule._replace(rows=_EXPERT_ROWS), [_EXPERT_ROWS]
    others = map(Tile._make, itertools.product(rows, (16, 24, 32)))
    return tuning.choose(f"GEMM: {product}", rule, others, tokens=512)


def _height(rows: Size, limit: int, strips: int) -> Size:
    """Tiles are equally high, and where there are few strips, enough to keep all threads busy."""
    wanted = ceil_div(2 * symbol("cpu.threads"), strips)
    tiles = least(round_up(ceil_div(rows, limit), wanted), ceil_div(rows, _LOWEST_TILE))
    return most(ceil_div(rows, most(tiles, 1)), 1)


def _span(product: Product) -> int:
    """The columns that are summed before a scale is applied. The last span may have fewer."""
    weight, blocks = product.weight, ceil_div(product.k, _BLOCK)
    if isinstance(weight, Packed) and weight.type.groups > 1:
        group = weight.type.group_size
        return max(n for n in range(_BLOCK, _LONGEST_SPAN + 1, _BLOCK) if group % n == 0)
    return _BLOCK * ceil_div(blocks, ceil_div(product.k, _LONGEST_SPAN))


def _operand_dtype(product: Product, target: Target) -> str:
    """What the activations are when they are multiplied."""
    if product.act_quant == "int8":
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
        args={"x": product.x, "values": values, "terms": terms if constants["integers"] else None},
        writes=("values", "terms"),
        constants=constants,
        work=product.k,
    )


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    weight, n, k = product.weight, product.n, product.k
    packed, dtype = isinstance(weight, Packed), _operand_dtype(product, target)
    constants = {
        **product.constants(_span(product)),
        "padded": round_up(k, _BLOCK),
        "symmetric": not isinstance(weight, Packed) or weight.type.symmetric,
        "integers": product.act_quant == "int8",
    }
    activations: dict[str, Any] = {"x": product.x}
    if product.act_quant or dtype != product.x.dtype or k % _BLOCK:
        yield (preparation := _prepare(product, dtype, constants))
        activations = {"x": preparation.args["values"], "terms": preparation.args["terms"]}

    # A strip is as wide as four vectors with 32 registers, and two with 16.
    strip = min(max(target.lanes * target.vector_registers // 8, PANEL), round_up(n, PANEL))
    few_rows = target.vector_registers // (4 if packed else 2)
    tile, columns, height = _tile(product), strip, None
    if not packed and not product.groups:  # Dot products along K can take a narrower strip.
        columns = strip - (strip - PANEL) * at_most(product.out.rows, few_rows)
    if not product.groups:
        height = _height(product.out.rows, tile.rows, strips=ceil_div(n, strip))
    decoded_lanes = (tile.kib << 10) // (4 * strip * _BLOCK) * _BLOCK
    yield Launch(
        "gemm/cpu.cc.j2",
        units=product.tiles(tile.rows if height is None else height) * ceil_div(n, columns),
        args=activations | product.args() | {"columns": columns, "height": height},
        writes=("out",),
        constants={
            **constants,
            "tile_rows": tile.rows,
            "few_rows": few_rows,
            "strip": strip,
            "piece": (tile.kib << 13) // (strip * product.bits),
            "decoded_lanes": decoded_lanes,
        },
        work=PANEL * k,
        scratch=4 * strip * (tile.rows + decoded_lanes),
        form="integer dot products" if constants["integers"] else "GEMV for a few rows, else GEMM",
    )


METHOD = Method(_launches, lambda rows, experts: _EXPERT_ROWS)
