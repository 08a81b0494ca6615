"""Sizes the GPU's mma.sync kernel."""

import itertools
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up


class Ring(NamedTuple):
    keys: int  # In a stage.
    stages: int


def skeleton(shape: Shape, target: Target) -> Skeleton:
    """Four warps share out a tile's rows, or when decoding, its keys."""
    element = 1 if shape.cache_dtype == "fp8" else 2
    padded = [round_up(size, 32 // element) for size in (shape.head_size, shape.value_size)]

    def scratch(ring: Ring) -> int:
        stage = ring.keys * sum(round_up(element * size, 128) for size in padded) + 1024
        return max(ring.stages * stage, 256 * (padded[1] + 12))

    def resident(ring: Ring) -> int:
        return min(3, target.shared_bytes // (scratch(ring) + 2048))

    if shape.mixed:
        ring = Ring(32 if max(padded) > 128 else 64, 2)
    else:
        keys = 128 // element if max(padded) <= 128 else 64
        rule = Ring(keys, 3 if resident(Ring(keys, 3)) > 1 else 2)
        others = filter(resident, map(Ring._make, itertools.product((64, 128), (2, 3, 4))))
        ring = tuning.choose(f"decode: {shape}", rule, others, tokens=32, length=2048)
    row_warps = 4 if shape.mixed else 1
    bounds = {} if shape.mixed else {"resident": resident(ring)}
    return Skeleton(
        "attention/mma.cc.j2",
        tile_rows=16 * row_warps,
        wanted_units=resident(ring) * target.processors,
        shortest_split=128,
        balanced=not shape.mixed,
        team=128,
        scratch=scratch(ring),
        constants=(("row_warps", row_warps), *(ring._asdict() | bounds).items()),
    )
