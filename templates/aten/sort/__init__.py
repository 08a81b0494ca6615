"""The positions of each row's first keys, in order. Equal keys keep theirs."""

from collections.abc import Iterator

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.aten.loops import typical
from kernmill.templates.kernel import Call, Launch
from kernmill.templates.operands import View, temporary
from kernmill.templates.rows.fused import power_of_two_from
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, plain

_SPARE = 256  # The fewest candidates that a CPU gathers between two sorts.
_RUN, _WAYS, _TEAM = 2048, 16, 256


def _entry_bytes(call: Call) -> int:
    return 2 * DTYPES[call["keys"].dtype].size


def _entries(call: Call, count: Size) -> View:
    """Room for so many `Entry`s in each row."""
    return temporary("i64", call["keys"].shape[0], count, _entry_bytes(call) // 8)


def on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    (rows, length), count = call["keys"].shape, call["order"].shape[1]
    room = {name: _entries(call, least(length, 2 * count + _SPARE)) for name in ("from", "to")}
    yield Launch(
        "aten/sort/cpu.cc.j2",
        units=rows,
        args=call.tensors() | room,
        writes=("order", *room),
        constants={"descending": call["descending"]},
        work=typical(length) + 16 * typical(count),
    )


def on_gpu(call: Call, target: Target) -> Iterator[Launch]:
    (rows, length), count = call["keys"].shape, call["order"].shape[1]
    width = min(max(power_of_two_from(typical(length)), 64), _RUN)
    buffers = [_entries(call, ceil_div(length, width) * least(count, width)) for _ in range(2)]
    constants = {"descending": call["descending"]}
    yield Launch(
        "aten/sort/runs.cc.j2",
        units=rows * ceil_div(length, width),
        args=call.tensors() | {"to": buffers[0]},
        writes=("order", "to"),
        constants=constants | {"width": width},
        team=min(width // 2, 512),
        scratch=width * _entry_bytes(call),
    )
    while width < 2**31 and plain(when := at_most(width + 1, length)) != 0:
        yield Launch(
            "aten/sort/merge.cc.j2",
            units=ceil_div(rows * ceil_div(length, width) * least(count, width), _TEAM),
            args=call.tensors()
            | {"from": buffers[0], "to": buffers[1], "width": least(width, length)},
            writes=("order", "to"),
            constants=constants | {"ways": _WAYS},
            team=_TEAM,
            when=when,
        )
        width, buffers = width * _WAYS, buffers[::-1]
