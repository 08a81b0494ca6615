"""Launches of pipeline.cc.j2: a source, perhaps a norm, and a sink, fused in one pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import ceil_div, round_up

_STREAMED = 2048  # Columns of a span, where no stage needs the whole row.
_IN_REGISTERS = 32768  # The longest span that a GPU block can hold.
_SMALL_TEAM = 128


class Stages(NamedTuple):
    activation: str | None = None
    gate: str | None = None  # Where the gates are, if the activation is gated.
    norm: str | None = None  # "rms" or "layer"
    unit_offset: bool = False
    stepwise: bool = False
    round_sum: bool = False  # The norm sees the sum as the residual stores it.
    sink: str = "floats"


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def streamed_span(width: int) -> int:
    """Spans of about equal length, which cut no group of up to 256 columns."""
    return min(width, round_up(ceil_div(width, ceil_div(width, _STREAMED)), 256))


def _crew(span: int, least: int) -> int:
    """GPU threads for a span: a part of a warp, or whole warps."""
    threads = ceil_div(span, 16 if span <= 4096 else 32)
    if threads <= 32:
        return max(power_of_two_from(threads), least)
    return min(round_up(threads, 32), 1024)


def launch(
    stages: Stages,
    args: Mapping[str, Any],
    target: Target | None = None,
    *,
    span: int | None = None,
    least_crew: int = 1,
    faults: Mapping[str, str] | None = None,
    writes: tuple[str, ...] = ("out", "residual"),
    **constants: Any,
) -> Launch:
    """`target` is needed if a stage holds its span, as norms and dynamic quantizers do."""
    x = args["x"]
    width = x.shape[-1] // (2 if stages.gate else 1)
    span = width if stages.norm else span or streamed_span(width)
    crew = _crew(span, least_crew)
    team, spans = crew if crew > 32 else _SMALL_TEAM, x.rows * ceil_div(width, span)
    on_cpu = target is not None and target.device == "cpu"
    spills = span > _IN_REGISTERS and not on_cpu
    held = temporary("f32", spans, round_up(span, 8 * crew)) if spills else None
    return Launch(
        "rows/pipeline.cc.j2",
        units=ceil_div(spans, team // crew),
        args={**args, "rows": x.rows, "held": held},
        writes=(*writes, "held"),
        constants={**stages._asdict(), "width": width, "span": span, "crew": crew, **constants},
        faults=faults or {},
        work=span * (team // crew) * (2 if stages.gate else 1),
        team=team,
        scratch=4 * round_up(span, 256) if on_cpu else 0,
    )
