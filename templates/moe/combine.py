"""Sums of experts' results."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for
from kernmill.templates.operands import View
from kernmill.templates.symbolic import ceil_div

_GPU_SEGMENT = 1024


def combine(
    rows: View, out: View, target: Target, shares: View | None, experts: View | None = None
) -> Launch:
    """With `experts`, a row whose entry there is negative adds nothing."""
    tokens, k, hidden = rows.shape
    segment = hidden if target.device == "cpu" else min(hidden, _GPU_SEGMENT)
    return Launch(
        "moe/combine.cc.j2",
        units=tokens * ceil_div(hidden, segment),
        args={"rows": rows, "experts": experts, "shares": shares, "out": out},
        writes=("out",),
        constants={"k": k, "hidden": hidden, "segment": segment},
        work=k * segment,
        team=team_for(segment),
    )


def _sum_experts(call: Call, target: Target) -> Iterator[Launch]:
    yield combine(call["x"], call["out"], target, call["weights"])


KERNELS = (Kernel("sum_experts", "rows", "tuned", _sum_experts),)
