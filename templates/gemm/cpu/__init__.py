"""Launches the CPU's kernel: on vectors, and for many rows on a matrix unit if there is one."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kernmill.runtime.weights.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm.cpu import decoding
from kernmill.templates.gemm.cpu.decoding import BLOCK, Decoder
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, most, round_up, symbol

_EXPERT_ROWS, _LOWEST_TILE = 96, 16
_DECODED_KIB, _FEW_COLUMNS = 24, 128
_STREAMS = 4  # Memory is fastest when a core reads at least so many at once.
_MATRIX_BLOCK = 32  # A multiple of the rows, and of the columns, that a matrix unit takes at once.


class Tile(NamedTuple):
    rows: int
    kib: int  # Of a decoded block of the weight, which stays in L1 while all the rows meet it.


def _tile(problem: Problem, on_matrices: bool = False) -> Tile:
    # Decoding a weight to floats, or for a matrix unit, pays off over many rows.
    is_low = problem.act_quant == "int8" and not on_matrices
    rule, rows = Tile(96 if is_low else 264, _DECODED_KIB), [48, 96, 264]
    if problem.groups:  # The sort has cut the rows up already.
        rule, rows = rule._replace(rows=_EXPERT_ROWS), [_EXPERT_ROWS]
    others = map(Tile._make, itertools.product(rows, (16, 24, 32)))
    return tuning.choose(f"GEMM: {problem}", rule, others, tokens=512)


def _height(rows: Size, limit: int, nr_blocks: int) -> Size:
    """Tiles are equally high, and with few NR blocks, enough to keep all threads busy."""
    wanted = ceil_div(2 * symbol("cpu.threads"), nr_blocks)
    tiles = least(round_up(ceil_div(rows, limit), wanted), ceil_div(rows, _LOWEST_TILE))
    return most(ceil_div(rows, most(tiles, 1)), 1)


def _operand_dtype(problem: Problem, target: Target) -> str:
    """What the activations are when they are multiplied."""
    if problem.act_quant == "int8":
        assert isinstance(problem.weight, Packed)
        is_small = problem.bits < 8 or problem.weight.type.reduce_range
        return "i8" if is_small or "i8" in target.dot_products else "i16"
    dtype, weight = problem.x.dtype, problem.weight
    if isinstance(weight, Packed):
        return "f32"
    if dtype in target.dot_products:
        return dtype if weight.dtype == dtype else "f32"
    # Few columns do not repay a pass to widen x, so each NR block widens it as it goes.
    return dtype if problem.n <= (_FEW_COLUMNS if target.isa == "avx2" else PANEL) else "f32"


def _prepare(problem: Problem, dtype: str, constants: dict[str, Any], when: Size) -> Launch:
    rows, length, order, spare = problem.x.rows, constants["padded"], None, 0
    if constants["integers"]:  # With room for cpu/terms.h.j2.
        length += ceil_div(length, constants["k_chunk"]) * (12 if constants["has_minimum"] else 8)
    if constants["limbs"]:  # And for cpu/limbs.h.j2.
        length += 3 * length // 4 + 4 * ceil_div(length, constants["k_chunk"])
    if constants["matrix_depth"]:  # It reads whole blocks of evenly spaced rows.
        spare = _MATRIX_BLOCK - 1
        if problem.groups and problem.groups.fanout:
            rows, order = problem.out.rows, problem.groups.order
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(dtype, (rows + spare) * when, round_up(length, 128) + 64)
    return Launch(
        "gemm/cpu/prepare.cc.j2",
        units=rows,
        args={"x": problem.x, "values": values, "order": order, **problem.quantizer_args()},
        writes=("values",),
        constants=constants,
        work=problem.k,
        when=when,
    )


def _decoder(problem: Problem, target: Target, on_matrices: bool = False) -> Decoder | None:
    if not isinstance(problem.weight, Packed):
        return None
    return Decoder(problem.weight.type, target, problem.act_quant == "int8", on_matrices)


def _padded(problem: Problem, decoder: Decoder | None) -> int:
    return int(round_up(problem.k, math.gcd(decoder.k_chunk, BLOCK) if decoder else BLOCK))


def _few_rows(decoder: Decoder | None, target: Target) -> int:
    """Up to so many rows, the weight is multiplied as it lies."""
    if decoder is None:
        return 16
    if decoder.integers and target.isa == "avx512" and not target.dot_products:
        return 2  # Each sum takes two registers, which leaves too few for decoding.
    if decoder.integers:
        return 16 if decoder.weight.format == "int4" else 4  # Nibbles are quick to unpack.
    return target.vector_registers // 4


def _mr(dtype: str, target: Target) -> int:
    if target.isa == "avx512" and not target.dot_products:
        # Pairs of small codes have 16-bit accumulators of their own. Larger codes are split in two.
        return {"i8": 3, "i16": 4}.get(dtype, 6)
    return 6 if target.vector_registers >= 16 else 2


def _matrix_depth(problem: Problem, target: Target) -> int:
    """The columns of K that the matrix unit takes at once, or 0 if it cannot serve."""
    decoder = _decoder(problem, target, on_matrices=True)
    if problem.n <= PANEL or (padded := _padded(problem, decoder)) % BLOCK:
        return 0
    if decoder and decoder.integers:
        depth = math.gcd(decoder.k_chunk, padded, 2 * BLOCK)
        return depth if depth >= BLOCK and "i8" in target.matrix_products else 0
    weight = problem.weight  # Only a decoded one is rounded to bf16.
    dtypes = {problem.x.dtype, "bf16" if isinstance(weight, Packed) else weight.dtype}
    serves = dtypes == {"bf16"} and not problem.act_quant and "bf16" in target.matrix_products
    return BLOCK if serves else 0


def _has_narrow_nr(problem: Problem, target: Target) -> bool:
    """Whether memory limits a GEMV, and an NR block of one panel would not keep it busy."""
    return target.isa == "avx2" and problem.act_quant == "int8" and problem.n > PANEL


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    if not (depth := _matrix_depth(problem, target)):
        tile, one = _tile(problem), 0
        if _has_narrow_nr(problem, target):
            experts = problem.weight.shape[0] if problem.groups else 1
            one = at_most(problem.out.rows, max(experts // 4, 1))
            yield from _multiply(problem, target, tile, when=one, only_few=True, panels=_STREAMS)
        yield from _multiply(problem, target, tile, when=1 - one)
        return
    limit = max(_few_rows(_decoder(problem, target), target), _LOWEST_TILE // 2)
    if problem.groups:  # Some experts get far more than their share.
        limit = limit // 2 * problem.weight.shape[0]
    few, tile = at_most(problem.out.rows, limit), _tile(problem, on_matrices=True)
    yield from _multiply(problem, target, tile, when=few, only_few=True)
    yield from _multiply(problem, target, tile, when=1 - few, matrix_depth=depth)


def _multiply(
    problem: Problem,
    target: Target,
    tile: Tile,
    *,
    when: Size = 1,
    only_few: bool = False,
    matrix_depth: int = 0,
    panels: int = 1,
) -> Iterator[Launch]:
    n, k, integers = problem.n, problem.k, problem.act_quant == "int8"
    dtype = "bf16" if matrix_depth and not integers else _operand_dtype(problem, target)
    decoder = _decoder(problem, target, on_matrices=matrix_depth > 0)
    constants = {
        **problem.constants(decoder.k_chunk if decoder else BLOCK),
        **(decoder.constants() if decoder else {"limbs": False}),
        "padded": (padded := _padded(problem, decoder)),
        "integers": integers,
        "matrix_depth": matrix_depth,
    }
    constants["carries"] = bool(decoder and decoder.carries and constants["act_group"] == k)
    x = problem.x
    if matrix_depth or problem.act_quant or constants["limbs"] or dtype != x.dtype or k != padded:
        yield (preparation := _prepare(problem, dtype, constants, when))
        x = preparation.args["values"]

    # An NR block is as wide as four vectors with 32 registers, and two with 16.
    widest = max(target.lanes * target.vector_registers // 8, panels * PANEL)
    nr = min(widest, round_up(n, PANEL))
    form, block = "integer dot products" if integers else "GEMV for a few rows, else GEMM", 1
    if only_few:
        form = f"vector dot products for {'one row' if panels > 1 else 'a few rows'}"
    if matrix_depth:
        form, block = "matrix products for many rows", _MATRIX_BLOCK
        nr = block * min(round_up(n, PANEL) // block, 2)
    few_rows, columns, height = _few_rows(decoder, target), nr, None
    if not decoder and not problem.groups and not matrix_depth:
        # Dot products along K can take a narrower NR block, and so share a small weight out.
        narrow, narrows = PANEL if n > PANEL else 4, at_most(problem.out.rows, few_rows)
        if n <= PANEL and target.isa == "avx2":  # There a second thread costs more than it saves.
            narrows *= at_most(3, problem.out.rows)
        columns = nr - (nr - narrow) * narrows
    if not problem.groups:
        height = round_up(_height(problem.out.rows, tile.rows, nr_blocks=ceil_div(n, nr)), block)
    if decoder and integers:
        decoded, decoded_bytes = decoder.decoded_k_chunks(nr, tile.kib << 10)
    else:
        decoded = (tile.kib << 10) // (4 * nr * BLOCK) * BLOCK
        decoded_bytes = 4 * nr * decoded
    block_m = round_up(tile.rows, block)
    yield Launch(
        "gemm/cpu/gemm.cc.j2",
        units=problem.tiles(block_m if height is None else height) * ceil_div(n, columns),
        args={"x": x, **problem.args(height), "columns": columns},
        writes=("out",),
        constants={
            **constants,
            "block_m": block_m,
            "few_rows": few_rows,
            "mr": _mr(dtype, target),
            "only_few": only_few or (n <= PANEL and not decoder),
            "nr": nr,
            "kc": (tile.kib << 13) // (nr * problem.bits),
            "decoded": decoded,  # A decoded block's K chunks, or for floats, its lines.
            "gemm": problem.config(gathered=matrix_depth > 0),
            "x_stride": x.strides[0] if matrix_depth else 0,
        },
        work=PANEL * k,
        scratch=4 * nr * block_m + decoded_bytes,
        when=when,
        form=form,
    )


def _unmet(problem: Problem, target: Target) -> Iterable[str]:
    return decoding.unmet(problem.weight.type) if isinstance(problem.weight, Packed) else ()


BACKEND = Backend(_launches, lambda rows, experts: _EXPERT_ROWS, _unmet)
