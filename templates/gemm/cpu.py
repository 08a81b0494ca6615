"""Launches the CPU's kernel: on vectors, and for many rows on a matrix unit if there is one."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kernmill.runtime.weights.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import cpu_decoder
from kernmill.templates.gemm.cpu_decoder import BLOCK, Decoder
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, most, round_up, symbol

_EXPERT_ROWS, _LOWEST_TILE = 96, 16
_PIECE_KIB, _FEW_COLUMNS = 24, 128
_STREAMS = 4  # Memory is fastest when a core reads at least so many at once.
_MATRIX_BLOCK = 32  # A multiple of the rows, and of the columns, that a matrix unit sums at once.


class Tile(NamedTuple):
    rows: int
    kib: int  # Of a piece of the weight, which stays in L1 while all the rows meet it.


def _tile(product: Product, on_matrices: bool = False) -> Tile:
    # Decoding a weight to floats, or for a matrix unit, pays off over many rows.
    is_low = product.act_quant == "int8" and not on_matrices
    rule, rows = Tile(96 if is_low else 264, _PIECE_KIB), [48, 96, 264]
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
        assert isinstance(product.weight, Packed)
        is_small = product.bits < 8 or product.weight.type.reduce_range
        return "i8" if is_small or "i8" in target.dot_products else "i16"
    dtype, weight = product.x.dtype, product.weight
    if isinstance(weight, Packed):
        return "f32"
    if dtype in target.dot_products:
        return dtype if weight.dtype == dtype else "f32"
    # Few columns do not repay a pass to widen x, so each strip widens it as it goes.
    return dtype if product.n <= (_FEW_COLUMNS if target.isa == "avx2" else PANEL) else "f32"


def _prepare(product: Product, dtype: str, constants: dict[str, Any], when: Size) -> Launch:
    rows, length, order, spare = product.x.rows, constants["padded"], None, 0
    if constants["integers"]:  # With room for cpu_terms.h.j2.
        length += ceil_div(length, constants["span"]) * (12 if constants["has_minimum"] else 8)
    if constants["digits"]:  # And for cpu_digits.h.j2.
        length += 3 * length // 4 + 4 * ceil_div(length, constants["span"])
    if constants["matrix_depth"]:  # It reads whole blocks of evenly spaced rows.
        spare = _MATRIX_BLOCK - 1
        if product.groups and product.groups.fanout:
            rows, order = product.out.rows, product.groups.order
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(dtype, (rows + spare) * when, round_up(length, 128) + 64)
    return Launch(
        "gemm/cpu_prepare.cc.j2",
        units=rows,
        args={"x": product.x, "values": values, "order": order, **product.quantizer_args()},
        writes=("values",),
        constants=constants,
        work=product.k,
        when=when,
    )


def _decoder(product: Product, target: Target, on_matrices: bool = False) -> Decoder | None:
    if not isinstance(product.weight, Packed):
        return None
    return Decoder(product.weight.type, target, product.act_quant == "int8", on_matrices)


def _padded(product: Product, decoder: Decoder | None) -> int:
    return int(round_up(product.k, math.gcd(decoder.span, BLOCK) if decoder else BLOCK))


def _few_rows(decoder: Decoder | None, target: Target) -> int:
    """Up to so many rows, the weight is multiplied as it lies."""
    if decoder is None:
        return 16
    if decoder.integers and target.isa == "avx512" and not target.dot_products:
        return 2  # Each sum takes two registers, which leaves too few for decoding.
    if decoder.integers:
        return 16 if decoder.weight.format == "int4" else 4  # Nibbles are quick to unpack.
    return target.vector_registers // 4


def _register_rows(dtype: str, target: Target) -> int:
    if target.isa == "avx512" and not target.dot_products:
        # Pairs of small codes have 16-bit sums of their own. Larger codes are split in two.
        return {"i8": 3, "i16": 4}.get(dtype, 6)
    return 6 if target.vector_registers >= 16 else 2


def _matrix_depth(product: Product, target: Target) -> int:
    """The columns of K that the matrix unit takes at once, or 0 if it cannot serve."""
    decoder = _decoder(product, target, on_matrices=True)
    if product.n <= PANEL or (padded := _padded(product, decoder)) % BLOCK:
        return 0
    if decoder and decoder.integers:
        depth = math.gcd(decoder.span, padded, 2 * BLOCK)
        return depth if depth >= BLOCK and "i8" in target.matrix_products else 0
    weight = product.weight  # Only a decoded one is rounded to bf16.
    dtypes = {product.x.dtype, "bf16" if isinstance(weight, Packed) else weight.dtype}
    serves = dtypes == {"bf16"} and not product.act_quant and "bf16" in target.matrix_products
    return BLOCK if serves else 0


def _has_narrow_strips(product: Product, target: Target) -> bool:
    """Whether memory limits one row's product, and a strip of one panel would not keep it busy."""
    return target.isa == "avx2" and product.act_quant == "int8" and product.n > PANEL


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    if not (depth := _matrix_depth(product, target)):
        tile, one = _tile(product), 0
        if _has_narrow_strips(product, target):
            experts = product.weight.shape[0] if product.groups else 1
            one = at_most(product.out.rows, max(experts // 4, 1))
            yield from _multiply(product, target, tile, when=one, only_few=True, panels=_STREAMS)
        yield from _multiply(product, target, tile, when=1 - one)
        return
    limit = max(_few_rows(_decoder(product, target), target), _LOWEST_TILE // 2)
    if product.groups:  # Some experts get far more than their share.
        limit = limit // 2 * product.weight.shape[0]
    few, tile = at_most(product.out.rows, limit), _tile(product, on_matrices=True)
    yield from _multiply(product, target, tile, when=few, only_few=True)
    yield from _multiply(product, target, tile, when=1 - few, matrix_depth=depth)


def _multiply(
    product: Product,
    target: Target,
    tile: Tile,
    *,
    when: Size = 1,
    only_few: bool = False,
    matrix_depth: int = 0,
    panels: int = 1,
) -> Iterator[Launch]:
    n, k, integers = product.n, product.k, product.act_quant == "int8"
    dtype = "bf16" if matrix_depth and not integers else _operand_dtype(product, target)
    decoder = _decoder(product, target, on_matrices=matrix_depth > 0)
    constants = {
        **product.constants(decoder.span if decoder else BLOCK),
        **(decoder.constants() if decoder else {"digits": False}),
        "padded": (padded := _padded(product, decoder)),
        "integers": integers,
        "matrix_depth": matrix_depth,
    }
    constants["carries"] = bool(decoder and decoder.carries and constants["act_group"] == k)
    x = product.x
    if matrix_depth or product.act_quant or constants["digits"] or dtype != x.dtype or k != padded:
        yield (preparation := _prepare(product, dtype, constants, when))
        x = preparation.args["values"]

    # A strip is as wide as four vectors with 32 registers, and two with 16.
    widest = max(target.lanes * target.vector_registers // 8, panels * PANEL)
    strip = min(widest, round_up(n, PANEL))
    form, block = "integer dot products" if integers else "GEMV for a few rows, else GEMM", 1
    if only_few:
        form = f"vector dot products for {'one row' if panels > 1 else 'a few rows'}"
    if matrix_depth:
        form, block = "matrix products for many rows", _MATRIX_BLOCK
        strip = block * min(round_up(n, PANEL) // block, 2)
    few_rows, columns, height = _few_rows(decoder, target), strip, None
    if not decoder and not product.groups and not matrix_depth:
        # Dot products along K can take a narrower strip, and so share a small weight out.
        narrow, narrows = PANEL if n > PANEL else 4, at_most(product.out.rows, few_rows)
        if n <= PANEL and target.isa == "avx2":  # There a second thread costs more than it saves.
            narrows *= at_most(3, product.out.rows)
        columns = strip - (strip - narrow) * narrows
    if not product.groups:
        height = round_up(_height(product.out.rows, tile.rows, strips=ceil_div(n, strip)), block)
    if decoder and integers:
        decoded, decoded_bytes = decoder.decoded_spans(strip, tile.kib << 10)
    else:
        decoded = (tile.kib << 10) // (4 * strip * BLOCK) * BLOCK
        decoded_bytes = 4 * strip * decoded
    tile_rows = round_up(tile.rows, block)
    yield Launch(
        "gemm/cpu.cc.j2",
        units=product.tiles(tile_rows if height is None else height) * ceil_div(n, columns),
        args={"x": x, **product.args(), "columns": columns, "height": height},
        writes=("out",),
        constants={
            **constants,
            "tile_rows": tile_rows,
            "few_rows": few_rows,
            "register_rows": _register_rows(dtype, target),
            "only_few": only_few or (n <= PANEL and not decoder),
            "strip": strip,
            "piece": (tile.kib << 13) // (strip * product.bits),
            "decoded": decoded,  # The spans of a piece, or for floats, its lines.
            "is_gathered": matrix_depth > 0,
            "x_stride": x.strides[0] if matrix_depth else 0,
            "is_corrected": product.is_corrected,
        },
        work=PANEL * k,
        scratch=4 * strip * tile_rows + decoded_bytes,
        when=when,
        form=form,
    )


def _unmet(product: Product, target: Target) -> Iterable[str]:
    return cpu_decoder.unmet(product.weight.type) if isinstance(product.weight, Packed) else ()


METHOD = Method(_launches, lambda rows, experts: _EXPERT_ROWS, _unmet)
