"""Sizes the CPU's vector kernel."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up, symbol

_THREADS = symbol("cpu.threads")


class Tile(NamedTuple):
    rows: int
    keys: int


def skeleton(shape: Shape, target: Target) -> Skeleton:
    if shape.layout == "split":
        return _split(shape)
    lanes = target.lanes
    widths = round_up(shape.head_size, 2 * lanes) + round_up(shape.value_size, lanes)
    if shape.is_wide and (shape.mixed or shape.group > 8):
        return _wide(shape, target, widths)
    if not shape.mixed:  # All heads of a key lie together, so one thread streams through them.
        rule = 8 if shape.kv_heads * shape.head_size >= 512 else 16  # A run is several KiB.
        run = tuning.choose(f"decode: {shape}", rule, (4, 8, 16), tokens=16, length=1024)
        return Skeleton(
            "attention/cpu.cc.j2",
            tile_rows=shape.group,
            heads_together=shape.kv_heads,
            wanted_units=16 * _THREADS,  # To even out a ragged batch.
            most_splits=4 * _THREADS,  # Each starts with nothing fetched.
            shortest_split=64,
            scratch=4 * shape.heads * (widths + 2 * lanes + 16),
            constants=(("uneven", True), ("run", run), ("few_rows", True), ("wide", 0)),
        )
    others = map(Tile._make, itertools.product((96, 192, 384), (32, 64, 128)))
    tile = Tile(384, 128) if lanes > 8 else Tile(192, 64)  # AVX-512 comes with an L2 of 1 MiB.
    rows, keys = tuning.choose(f"prefill: {shape}", tile, others, tokens=1024, length=1024)
    return _many_rows(shape, target, widths, Tile(rows, keys), _most_vectors(target))


def _most_vectors(target: Target) -> int:
    """Across the rows of a band."""
    return 3 if target.vector_registers >= 16 else 1


def _wide(shape: Shape, target: Target, widths: int) -> Skeleton:
    """MLA's many heads on one key make even decode a matter of arithmetic."""
    most = _most_vectors(target)
    if shape.mixed:
        return _many_rows(shape, target, widths, Tile(96, 64), most)
    vectors = min(range(most, 0, -1), key=lambda n: round_up(shape.group, n * target.lanes))
    band = vectors * target.lanes
    rows = min(round_up(shape.group, band), round_up(128, band))
    return _many_rows(shape, target, widths, Tile(rows, 64), vectors)


def _many_rows(shape: Shape, target: Target, widths: int, tile: Tile, vectors: int) -> Skeleton:
    rows, keys = tile
    paths = ("few_rows", shape.mixed), ("wide", vectors)
    return Skeleton(
        "attention/cpu.cc.j2",
        tile_rows=rows,
        wanted_units=(4 if shape.mixed else 8) * _THREADS,
        scratch=4 * ((rows + keys) * widths + 3 * target.lanes * keys + 4 * rows),
        constants=(("uneven", True), ("run", 16), ("keys", keys), *paths),
    )


def split_unmet(shape: Shape) -> Iterator[str]:
    if shape.block_size not in (8, 16, 32, 64):
        yield f"needs blocks of 8, 16, 32 or 64 keys, not {shape.block_size}"


def _split(shape: Shape) -> Skeleton:
    keys, rows = 128, round_up(shape.group, 8) + 8
    return Skeleton(
        "attention/cpu_split.cc.j2",
        tile_rows=shape.group,
        wanted_units=16 * _THREADS,
        most_splits=4 * _THREADS,
        scratch=4 * (rows * (5 * shape.head_size + keys + 48) + shape.head_size * shape.block_size),
        constants=(("uneven", True), ("keys", keys)),
    )
