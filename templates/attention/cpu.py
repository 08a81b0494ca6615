"""Sizes the CPU's vector kernel."""

from kernmill.targets import Target
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up, symbol

_UNITS_PER_THREAD = 16
_TILE_ROWS, _KEYS = 192, 64


def skeleton(shape: Shape, target: Target) -> Skeleton:
    lanes, threads = target.lanes, symbol("cpu.threads")
    widths = round_up(shape.head_size, 2 * lanes) + round_up(shape.value_size, lanes)
    if not shape.mixed:  # All heads of a key lie together, so one thread streams through them.
        return Skeleton(
            "attention/cpu.cc.j2",
            tile_rows=shape.group,
            heads_together=shape.kv_heads,
            wanted_units=_UNITS_PER_THREAD * threads,
            shortest_split=64,
            scratch=4 * shape.heads * (widths + 2 * lanes),
            constants=(("uneven", True),),
        )
    rows, keys = _TILE_ROWS, _KEYS
    return Skeleton(
        "attention/cpu.cc.j2",
        tile_rows=rows,
        wanted_units=4 * threads,
        scratch=4 * ((rows + keys) * widths + rows * (keys + 2 * lanes)),
        constants=(("uneven", True), ("keys", keys)),
    )
