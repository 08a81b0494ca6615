"""What plain torch ops need beyond generated code. Each is one template for CPUs and GPUs alike."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.symbolic import Size, ceil_div

_LANES = 256  # Of a scatter, for each unit.
_LONG = 4096  # What a dynamic length is taken for, in choosing a team.


def _typical(length: Size) -> int:
    return length if isinstance(length, int) else _LONG


def _expect(call: Call, target: Target) -> Iterator[Launch]:
    args = {"holds": call["holds"].insert_axes(0, [1])}
    yield Launch("aten/expect.cc.j2", 1, args, (), faults={"VIOLATED": call["message"]})


def _along_rows(call: Call, target: Target) -> Iterator[Launch]:
    rows, length = call["x"].shape
    team = team_for(_typical(length))
    yield Launch(
        f"aten/{call.op}.cc.j2",
        units=rows,
        args=call.tensors(),
        writes=call.writes,
        constants={"reduce": call["reduce"]},
        work=_typical(length),
        team=team,
        scratch=8 * team,
    )


def _sort(call: Call, target: Target) -> Iterator[Launch]:
    rows, length = call["keys"].shape
    yield Launch(
        "aten/sort.cc.j2",
        units=rows,
        args=call.tensors() | {"count": call["count"]},
        writes=call.writes,
        constants={"descending": call["descending"]},
        work=16 * _typical(length),
        team=team_for(_typical(length)),
    )


def _scatter(call: Call, target: Target) -> Iterator[Launch]:
    steps, lanes = call["values"].shape
    yield Launch(
        "aten/scatter.cc.j2",
        units=ceil_div(lanes, _LANES),
        args=call.tensors(),
        writes=call.writes,
        constants={"reduce": call["reduce"], "lanes": _LANES},
        work=_LANES * _typical(steps),
        team=_LANES,
    )


KERNELS = (
    Kernel("expect", "aten", "portable", _expect),
    Kernel("reduce", "aten", "portable", _along_rows),
    Kernel("scan", "aten", "portable", _along_rows),
    Kernel("sort", "aten", "portable", _sort),
    Kernel("scatter", "aten", "portable", _scatter),
)
