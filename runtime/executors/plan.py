"""Specializes a GPU launch plan to one set of shapes and strides, and to a count of SMs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernmill.runtime.artifact.manifest import SMS, Copy, Fill, KernelLaunch, Signature
from kernmill.runtime.expr import Expr, fold

_WORD = 2**64 - 1


class Step(NamedTuple):
    action: KernelLaunch | Copy | Fill
    grid: tuple[int, ...]
    slots: list[int]  # Where each of its arguments is: see `BoundPlan`.


class BoundPlan(NamedTuple):
    """The steps' arguments are `compute(inputs)` followed by `constants`.

    `inputs` are the signature's moving inputs, then the addresses of the status and the scratch.
    """

    steps: list[Step]
    compute: Callable[[list[int]], tuple[int, ...]]
    computed: int
    constants: list[int]
    scratch_bytes: int


def bind(signature: Signature, fixed: Mapping[str, int], sms: int) -> BoundPlan:
    """Steps with nothing to do, such as a GEMM's kernels for other M buckets, are dropped."""
    plan = signature.plan
    assert plan is not None
    names = (*signature.moving, "status", "scratch")
    known: dict[str, int | str] = {**fixed, SMS: sms}
    known |= {name: f"i[{n}]" for n, name in enumerate(names)}
    for name, expr in plan.values:
        known[name] = fold(expr, known)

    pending = []
    for action in plan.steps:
        work, arguments = _operands(action)
        grid = tuple(int(fold(size, known)) for size in work)
        if all(grid):
            pending.append((action, grid, [fold(argument, known) for argument in arguments]))

    distinct = dict.fromkeys(value for _, _, arguments in pending for value in arguments)
    sources = [value for value in distinct if isinstance(value, str)]
    constants = [value for value in distinct if isinstance(value, int)]
    slot_of = {value: slot for slot, value in enumerate([*sources, *constants])}
    return BoundPlan(
        steps=[
            Step(action, grid, [slot_of[v] for v in values]) for action, grid, values in pending
        ],
        compute=eval(f"lambda i: ({''.join(f'{source} & {_WORD}, ' for source in sources)})"),
        computed=len(sources),
        constants=[value & _WORD for value in constants],
        scratch_bytes=int(fold(plan.scratch_bytes, known)),
    )


def _operands(action: KernelLaunch | Copy | Fill) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """A step's amount of work, and its arguments."""
    match action:
        case KernelLaunch():
            return action.grid, action.arguments
        case Copy():
            return (action.size,), (action.destination, action.source)
        case Fill():
            return (action.size,), (action.destination, action.pattern)
