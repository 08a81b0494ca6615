"""Launches the CPU's vector kernel."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kernmill.runtime.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import cpu_decoder
from kernmill.templates.gemm.cpu_decoder import BLOCK, Decoder
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, most, round_up, symbol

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


def _operand_dtype(product: Product, target: Target) -> str:
    """What the activations are when they are multiplied."""
    if product.act_quant == "int8":
        return "i8" if product.bits < 8 or "i8" in target.dot_products else "i16"
    dtype, weight = product.x.dtype, product.weight
    native = not isinstance(weight, Packed) and weight.dtype == dtype in target.dot_products
    return dtype if native else "f32"


def _prepare(product: Product, dtype: str, constants: dict[str, Any]) -> Launch:
    rows, length = product.x.rows, constants["padded"]
    if constants["integers"]:  # With room for cpu_terms.h.j2.
        length += ceil_div(length, constants["span"]) * (12 if constants["has_minimum"] else 8)
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(dtype, rows, round_up(length, 128) + 64)
    return Launch(
        "gemm/cpu_prepare.cc.j2",
        units=rows,
        args={"x": product.x, "values": values, **product.quantizer_args()},
        writes=("values",),
        constants=constants,
        work=product.k,
    )


def _few_rows(decoder: Decoder | None, target: Target) -> int:
    """Up to so many rows, the weight is multiplied as it lies."""
    if decoder is None:
        return target.vector_registers // 2
    if decoder.integers:
        return 16 if decoder.weight.format == "int4" else 4  # Nibbles are quick to unpack.
    return target.vector_registers // 4


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    weight, n, k = product.weight, product.n, product.k
    dtype, integers = _operand_dtype(product, target), product.act_quant == "int8"
    decoder = Decoder(weight.type, target, integers) if isinstance(weight, Packed) else None
    span = decoder.span if decoder else BLOCK
    constants = {
        **product.constants(span),
        **(decoder.constants() if decoder else {}),
        "padded": (padded := round_up(k, math.gcd(span, BLOCK))),
        "integers": integers,
    }
    x = product.x
    if product.act_quant or dtype != product.x.dtype or k != padded:
        yield (preparation := _prepare(product, dtype, constants))
        x = preparation.args["values"]

    # A strip is as wide as four vectors with 32 registers, and two with 16.
    strip = min(max(target.lanes * target.vector_registers // 8, PANEL), round_up(n, PANEL))
    tile, few_rows, columns, height = _tile(product), _few_rows(decoder, target), strip, None
    if not decoder and not product.groups:  # Dot products along K can take a narrower strip.
        columns = strip - (strip - PANEL) * at_most(product.out.rows, few_rows)
    if not product.groups:
        height = _height(product.out.rows, tile.rows, strips=ceil_div(n, strip))
    if decoder and integers:
        decoded, decoded_bytes = decoder.decoded_spans(strip, tile.kib << 10)
    else:
        decoded = (tile.kib << 10) // (4 * strip * BLOCK) * BLOCK
        decoded_bytes = 4 * strip * decoded
    yield Launch(
        "gemm/cpu.cc.j2",
        units=product.tiles(tile.rows if height is None else height) * ceil_div(n, columns),
        args={"x": x, **product.args(), "columns": columns, "height": height},
        writes=("out",),
        constants={
            **constants,
            "tile_rows": tile.rows,
            "few_rows": few_rows,
            "strip": strip,
            "piece": (tile.kib << 13) // (strip * product.bits),
            "decoded_spans" if integers else "decoded_lanes": decoded,
            "is_corrected": product.is_corrected,
        },
        work=PANEL * k,
        scratch=4 * strip * tile.rows + decoded_bytes,
        form="integer dot products" if integers else "GEMV for a few rows, else GEMM",
    )


def _unmet(product: Product, target: Target) -> Iterable[str]:
    return cpu_decoder.unmet(product.weight.type) if isinstance(product.weight, Packed) else ()


METHOD = Method(_launches, lambda rows, experts: _EXPERT_ROWS, _unmet)
