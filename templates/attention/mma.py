"""Sizes the GPU's mma.sync kernel."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up


class Ring(NamedTuple):
    keys: int  # In a stage.
    stages: int


def split_unmet(shape: Shape) -> Iterator[str]:
    if shape.block_size % (piece := 16 // DTYPES[shape.cache_dtype].size):
        yield f"needs {shape.cache_dtype} blocks of a multiple of {piece} keys"
    if shape.is_wide:
        yield "needs heads of at most 256"


def skeleton(shape: Shape, target: Target) -> Skeleton:
    """Four warps share out a tile's rows, or when decoding its keys, or a wide head's columns."""
    element, column_warps = DTYPES[shape.cache_dtype].size, 4 if shape.is_wide else 1
    span = 32 // element * column_warps
    padded = [round_up(size, span) for size in (shape.head_size, shape.value_size)]
    row_warps = 4 if shape.mixed else 1
    if shape.is_wide:
        row_warps = 2 if shape.layout == "latent" and (shape.mixed or shape.group > 16) else 1
    warps = max(4, row_warps * column_warps)

    def scratch(ring: Ring) -> int:
        held = padded[:1] if shape.layout == "latent" else padded
        stage = ring.keys * sum(round_up(element * size, 128) for size in held) + 1024
        products = 64 * warps * ring.keys * shape.is_wide
        return max(ring.stages * stage + products, 64 * warps // column_warps * (padded[1] + 12))

    def resident(ring: Ring) -> int:
        return min(12 // warps, target.shared_bytes // (scratch(ring) + 2048))

    if shape.is_wide:
        ring = Ring(8 * warps, 2)
    elif shape.mixed:
        ring = Ring(32 if max(padded) > 128 else 64, 2)
    else:
        keys = 128 // element if max(padded) <= 128 else 64
        rule = Ring(keys, 3 if resident(Ring(keys, 3)) > 1 else 2)
        others = filter(resident, map(Ring._make, itertools.product((64, 128), (2, 3, 4))))
        ring = tuning.choose(f"decode: {shape}", rule, others, tokens=32, length=2048)
    bounds = {} if shape.mixed else {"resident": resident(ring)}
    shares = {"row_warps": row_warps, "column_warps": column_warps}
    return Skeleton(
        "attention/mma.cc.j2",
        tile_rows=16 * row_warps,
        wanted_units=resident(ring) * target.processors,
        shortest_split=128,
        balanced=not shape.mixed,
        team=32 * warps,
        scratch=scratch(ring),
        constants=tuple((shares | ring._asdict() | bounds).items()),
    )
