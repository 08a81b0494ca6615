"""Launches of fused.cc.j2: a source, perhaps a norm, and a sink, fused in one pass."""

from collections.abc import Mapping
from typing import Any

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Real, View, temporary
from kernmill.templates.rows.config import MOST_HELD, Quantizer, Stages, Tile
from kernmill.templates.symbolic import ceil_div, round_up

_ON_THE_STACK = 8192  # The longest segment that a CPU thread holds without scratch.
_REGISTERS = 65536  # Of a multiprocessor.
_SMALL_TEAM = 128


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def resident_blocks(x: View, team: int, registers: int) -> int:
    """Caps a thread's registers at what aligned rows of 16-bit numbers need.

    The code for unaligned rows would take more, and cost every call its occupancy.
    """
    usual = DTYPES[x.dtype].size == 2 and x.shape[-1] % 8 == 0
    return max(1, _REGISTERS // (team * registers * (1 if usual else 2)))


def _streamed_segment(width: int, longest: int) -> int:
    """Segments of about equal length, which cut no group of up to 256 columns."""
    return min(width, round_up(ceil_div(width, ceil_div(width, longest)), 256))


def _thread(
    stages: Stages, fp4: bool, width: int, segment: int | None, residual: bool
) -> tuple[int, int]:
    """A GPU thread's columns and registers. It takes more where a long segment shares one scale."""
    if segment or (stages.norm and width > 4096):
        return 32, 80 if stages.gate or residual or (segment and stages.norm) else 56
    return 8 if stages.gate and not fp4 else 16, 40


def _threads_per_row(threads: int, least: int) -> int:
    """A part of a warp, or whole warps."""
    if threads <= 32:
        return max(power_of_two_from(threads), least)
    return min(round_up(threads, 32), 1024)


def launch(
    stages: Stages,
    args: Mapping[str, Any],
    target: Target | None = None,
    quantizer: Quantizer | None = None,
    segment: int | None = None,
    least_threads: int = 1,
) -> Launch:
    """`segment` is the columns that the sink needs at once. With one, or a norm, give `target`."""
    x = args["x"]
    width = x.shape[-1] // (2 if stages.gate else 1)
    fp4 = quantizer is not None and quantizer.codes == "e2m1"
    share, registers = _thread(stages, fp4, width, segment, bool(args.get("residual")))
    segment = width if stages.norm else segment or _streamed_segment(width, share * _SMALL_TEAM)
    threads_per_row = _threads_per_row(ceil_div(segment, share), least_threads)
    team = threads_per_row if threads_per_row > 32 else _SMALL_TEAM
    segments, tile = x.rows * ceil_div(width, segment), Tile(width, segment, threads_per_row)
    resident = resident_blocks(x, team, registers)
    on_cpu = target is not None and target.is_cpu
    spills = segment > MOST_HELD and not on_cpu
    held = temporary("f32", segments, round_up(segment, 8 * threads_per_row)) if spills else None
    return Launch(
        "rows/fused.cc.j2",
        units=ceil_div(segments, team // threads_per_row),
        args={"threshold": Real.of(0), **args, "rows": x.rows, "held": held},
        writes=("out", "residual", "scales", "zeros", "held"),
        constants={"stages": stages, "quantizer": quantizer, "tile": tile, "resident": resident},
        work=segment * (team // threads_per_row) * (2 if stages.gate else 1),
        team=team,
        brief=True,
        scratch=4 * round_up(segment, 16) if on_cpu and segment > _ON_THE_STACK else 0,
    )
