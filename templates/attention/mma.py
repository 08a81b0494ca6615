"""Sizes the GPU's mma.sync kernel."""

from kernmill.targets import Target
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up


def skeleton(shape: Shape, target: Target) -> Skeleton:
    """Four warps share out a tile's rows, or when decoding, its keys."""
    padded = round_up(shape.head_size, 16), round_up(shape.value_size, 16)
    row_warps = 4 if shape.mixed else 1
    keys = 32 if shape.mixed and max(padded) > 128 else 64
    stage = keys * (2 * (sum(padded) + 16) + 4)
    stages = 3 if not shape.mixed and 3 * stage <= target.shared_bytes // 2 else 2
    scratch = max(stages * stage, 4 * 64 * (padded[1] + 12))
    resident = min(4, max(1, target.shared_bytes // (scratch + 1024)))
    return Skeleton(
        "attention/mma.cc.j2",
        tile_rows=16 * row_warps,
        wanted_units=resident * target.processors,
        shortest_split=128,
        team=128,
        scratch=scratch,
        constants=(("row_warps", row_warps), ("keys", keys), ("stages", stages)),
    )
