"""The microkernels of plain torch ops."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.aten import loops, matmul, sort
from kernmill.templates.aten.loops import typical
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.operands import temporary
from kernmill.templates.symbolic import at_most, ceil_div, least, most

_LANES = 256  # Of a scatter, for each unit.
_SHORTEST_CHUNK, _MOST_CHUNKS = 2048, 1024  # Of a row that a GPU scans.
_REDUCTIONS = {"sum": "Sum", "prod": "Product", "amax": "Largest", "amin": "Least"}


def _expect(call: Call, target: Target) -> Iterator[Launch]:
    args = {"holds": call["holds"].insert_axes(0, [1])}
    yield Launch("aten/expect.cc.j2", 1, args, (), faults={"VIOLATED": call["message"]})


def _in_64_bits(call: Call) -> str:
    return f"{_REDUCTIONS[call['reduce']]}<{'double' if call['x'].dtype == 'f32' else 'i64'}>"


def _reduce(call: Call, target: Target) -> Iterator[Launch]:
    rows, length = call["x"].shape
    team, constants = team_for(typical(length)), {"op": _in_64_bits(call)}
    args = {"reduce": None}
    yield call.launch(
        "aten/reduce.cc.j2", rows, args=args, constants=constants, team=team, scratch=8 * team
    )


def _scan_on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    (rows, length), constants = call["x"].shape, {"op": _in_64_bits(call)}
    args = {"reduce": None}
    yield call.launch(
        "aten/scan_cpu.cc.j2", rows, args=args, constants=constants, work=typical(length)
    )


def _scan_on_gpu(call: Call, target: Target) -> Iterator[Launch]:
    rows, length = call["x"].shape
    chunks = most(least(ceil_div(length, _SHORTEST_CHUNK), _MOST_CHUNKS), 1)
    args = {**call.tensors(), "totals": temporary("i64", rows, chunks)}
    team = team_for(min(typical(length), _SHORTEST_CHUNK))
    for writes, when in (("totals", at_most(2, chunks)), ("out", 1)):
        yield Launch(
            "aten/scan_gpu.cc.j2",
            units=rows * chunks,
            args=args,
            writes=(writes,),
            constants={"op": _in_64_bits(call), "only_totals": writes == "totals"},
            team=team,
            scratch=8 * team,
            when=when,
        )


def _scatter(call: Call, target: Target) -> Iterator[Launch]:
    steps, lanes = call["values"].shape
    yield Launch(
        "aten/scatter.cc.j2",
        units=ceil_div(lanes, _LANES),
        args=call.tensors(),
        writes=call.writes,
        constants={"op": _REDUCTIONS.get(call["reduce"]), "lanes": _LANES},
        work=_LANES * typical(steps),
        team=_LANES,
    )


KERNELS = (
    Kernel("loops", "aten", "tuned", loops.launches),
    Kernel("matmul", "vector", "tuned", matmul.on_cpu, "cpu"),
    Kernel("matmul", "plain", "portable", matmul.on_gpu, "gpu"),
    Kernel("transpose", "tiles", "tuned", matmul.transposed, "gpu"),
    Kernel("sort", "radix", "tuned", sort.on_cpu, "cpu"),
    Kernel("sort", "merge", "tuned", sort.on_gpu, "gpu"),
    Kernel("scan", "vector", "tuned", _scan_on_cpu, "cpu"),
    Kernel("scan", "chunks", "tuned", _scan_on_gpu, "gpu"),
    Kernel("expect", "aten", "portable", _expect),
    Kernel("reduce", "aten", "portable", _reduce),
    Kernel("scatter", "aten", "portable", _scatter),
)
