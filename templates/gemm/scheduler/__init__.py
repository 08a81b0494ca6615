"""The run-time arguments of a GPU's tile scheduler: see stream_k.h.j2."""

from typing import Any, NamedTuple

from kernmill.templates import policy
from kernmill.templates.gemm.config import Schedule
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import Size, least, mod

WRITES = ("partials", "counters")


class Grid(NamedTuple):
    blocks: Size
    args: dict[str, Any]


def grid(
    schedule: Schedule,
    m_blocks: Size,
    n_blocks: int,
    workers: Size,
    splitting: policy.StreamK,
    accumulators: tuple[str, int],
    when: Size,
) -> Grid:
    """`workers` run at once. `accumulators` are a block's dtype and count of them."""
    args, tiles, left, sharers = {"m_blocks": m_blocks}, m_blocks * n_blocks, 0, 0
    if schedule.stream_k:
        left, (dtype, count) = mod(tiles, workers), accumulators
        sharers = splitting.workers(left, workers)
        slots = least(tiles * (splitting.splits + 1), 2 * workers)  # One for each tile and sharer.
        args |= {
            "stream_tiles": left,
            "stream_workers": sharers,
            "partials": temporary(dtype, when * slots, schedule.cluster, count),
            "counters": temporary("i64", when * workers, schedule.cluster),
        }
    if not schedule.persistent:
        return Grid(tiles - left + sharers, args)
    blocks = least(tiles - left + sharers, workers) * schedule.cluster
    return Grid(blocks, args | {"blocks": blocks})
