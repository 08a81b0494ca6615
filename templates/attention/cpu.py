"""Sizes the CPU's vector kernel."""

from kernmill.targets import Target
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up, symbol

_UNITS_PER_THREAD = 16
_TILE_ROWS, _KEYS = 192, 64
_RUN_ELEMENTS = 8192  # Of the keys that are fetched ahead.


def skeleton(shape: Shape, target: Target) -> Skeleton:
    lanes, threads = target.lanes, symbol("cpu.threads")
    widths = round_up(shape.head_size, 2 * lanes) + round_up(shape.value_size, lanes)
    if not shape.mixed:  # All heads of a key lie together, so one thread streams through them.
        run = 8 if 16 * shape.kv_heads * shape.head_size > _RUN_ELEMENTS else 16
        return Skeleton(
            "attention/cpu.cc.j2",
            tile_rows=shape.group,
            heads_together=shape.kv_heads,
            wanted_units=_UNITS_PER_THREAD * threads,
            shortest_split=64,
            scratch=4 * shape.heads * (widths + 2 * lanes + 16),
            constants=(("uneven", True), ("run", run)),
        )
    rows, keys = _TILE_ROWS, _KEYS
    return Skeleton(
        "attention/cpu.cc.j2",
        tile_rows=rows,
        wanted_units=4 * threads,
        scratch=4 * ((rows + keys) * widths + rows * (keys + 2 * lanes)),
        constants=(("uneven", True), ("run", 16), ("keys", keys)),
    )
