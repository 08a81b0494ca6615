"""Launches a loop nest, whose body compiler/backend/loop_body.py has printed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch
from kernmill.templates.operands import View
from kernmill.templates.rows.fused import power_of_two_from
from kernmill.templates.symbolic import Size, ceil_div, round_up

_LONG = 4096  # What a dynamic length is taken for.
_TEAM, _LARGEST_TEAM = 256, 1024


@dataclass(frozen=True)
class Loops:
    """`loops`. Its axes are the outer ones, those that a lane reduces in steps, and the inner."""

    body: tuple[str, ...] = field(repr=False)
    extents: tuple[str, ...]  # As C++.
    outer: int
    whole_rows: bool  # It reduces along the inner axis, so rows are not cut into segments.
    held: int  # Rows of floats that a CPU thread keeps in scratch.


def typical(length: Size) -> int:
    return length if isinstance(length, int) else _LONG


def _without_sizes(operand: Any) -> Any:
    """A body has its own extents, which may need more than the 32 bits of a tensor's size."""
    return (
        replace(operand, shape=(1,) * len(operand.shape)) if isinstance(operand, View) else operand
    )


def launches(call: Call, target: Target) -> Iterator[Launch]:
    loops, (*others, length) = call["loops"], call["shape"]
    rows, steps = math.prod(others[: loops.outer]), math.prod(map(typical, others[loops.outer :]))
    unroll = 4 if len(loops.body) < 100 and steps == 1 else 1
    threads = power_of_two_from(ceil_div(typical(length), unroll))
    threads = min(threads, _LARGEST_TEAM if loops.whole_rows and threads > 4096 else _TEAM)
    team, segment = max(threads, _TEAM), threads * unroll
    if target.is_cpu:
        threads, team, segment = 1, 1, _LONG if steps < 16 else 128
    segments = 1 if loops.whole_rows else ceil_div(length, segment)
    elements = typical(length) if loops.whole_rows else min(typical(length), segment)
    yield Launch(
        "aten/loops/nest.cc.j2",
        units=ceil_div(rows * segments, team // threads),
        args={
            name: _without_sizes(value)
            for name, value in call.args.items()
            if name not in ("loops", "shape")
        },
        writes=call.writes,
        constants={
            "loops": loops,
            "length": length if isinstance(length, int) else 0,
            "segment": segment,
            "threads_per_row": threads,
            "unroll": unroll,
            "keeps_subnormals": True,
        },
        work=max(elements, 16) * steps * ceil_div(len(loops.body), 16),
        team=team,
        scratch=4 * loops.held * round_up(typical(length), 16),
        brief=True,
    )
