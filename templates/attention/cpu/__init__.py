"""Sizes the CPU's vector kernels."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.config import Config, Shape
from kernmill.templates.symbolic import round_up, symbol

_THREADS = symbol("cpu.threads")
_MOST_ROW_STATES = 256  # They stay in L2.
_MATRIX_BLOCK = 32  # A matrix unit takes multiples of so many rows, keys and columns.


class Tile(NamedTuple):
    rows: int
    keys: int


def config(shape: Shape, target: Target) -> Config:
    if shape.layout == "split":
        return _split(shape)
    lanes = target.lanes
    widths = round_up(shape.head_size, 2 * lanes) + round_up(shape.value_size, lanes)
    run = 8 if shape.kv_heads * shape.head_size >= 512 else 16  # A run is several KiB.
    fills_q_blocks = shape.is_wide and shape.group >= (16 if target.isa == "avx2" else 33)
    if not shape.mixed and not fills_q_blocks:  # Else MLA: like prefill.
        run = tuning.choose(f"decode: {shape}", run, (4, 8, 16), tokens=16, length=1024)
        return Config(
            "attention/cpu/flash.cc.j2",
            block_m=shape.group,
            heads_together=shape.kv_heads,  # They lie together, so one thread streams through them.
            wanted_units=16 * _THREADS,  # To even out a ragged batch.
            most_splits=4 * _THREADS,  # Each starts with nothing fetched.
            shortest_split=64,
            scratch=_row_states(shape.heads, widths, lanes),
            constants=(("uneven", True), ("run", run), ("many_rows", False), ("matrix", 0)),
        )
    wide = 3 if target.vector_registers >= 16 else 1  # The vectors across a Q block's rows.
    if shape.is_wide:  # Q blocks of 16 or 64 rows divide MLA's heads.
        wide = target.vector_registers // 8
        rows, keys = Tile(8 * lanes, 64)
    else:
        others = map(Tile._make, itertools.product((96, 192, 384), (32, 64, 128)))
        tile = Tile(384, 128) if lanes > 8 else Tile(192, 64)  # AVX-512 comes with an L2 of 1 MiB.
        rows, keys = tuning.choose(f"prefill: {shape}", tile, others, tokens=1024, length=1024)
    matrix = _MATRIX_BLOCK if shape.cache_dtype == "bf16" in target.matrix_products else 0
    if matrix:
        rows, wide = round_up(rows, matrix), matrix // lanes
        widths = round_up(shape.head_size, matrix) + round_up(shape.value_size, matrix)
    constants = {"uneven": True, "run": run, "many_rows": True, "keys": keys, "wide": wide}
    gathered = min(wide * lanes // 2, _MOST_ROW_STATES // shape.kv_heads)
    gathered *= shape.mixed and shape.kv_heads > 1 and gathered >= shape.group
    q_blocks = 4 * ((rows + keys) * widths + wide * lanes * keys + 4 * rows)
    return Config(
        "attention/cpu/flash.cc.j2",
        block_m=rows,
        wanted_units=(4 if shape.mixed else 2) * _THREADS,  # MLA has large partials to merge.
        most_splits=4 * _THREADS,
        gathered_rows=gathered,
        scratch=max(q_blocks, _row_states(shape.kv_heads * gathered, widths, lanes)),
        constants=(*constants.items(), ("matrix", matrix)),
    )


def _row_states(count: int, widths: int, lanes: int) -> int:
    """Their bytes: see cpu/decode.h.j2."""
    return 4 * count * (widths + 2 * lanes + 16)


def split_unmet(shape: Shape) -> Iterator[str]:
    if shape.block_size not in (8, 16, 32, 64):
        yield f"needs blocks of 8, 16, 32 or 64 keys, not {shape.block_size}"


def _split(shape: Shape) -> Config:
    keys, rows = 128, 2 * shape.group  # With spare ones.
    row, page = 5 * shape.head_size + keys + 48, shape.head_size * shape.block_size
    return Config(
        "attention/cpu/x_split.cc.j2",
        block_m=shape.group,
        wanted_units=16 * _THREADS,
        most_splits=4 * _THREADS,
        scratch=4 * (rows * row + page),
        constants=(("uneven", True), ("keys", keys)),
    )
