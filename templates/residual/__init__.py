"""A layer's residual sum."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for


def _add_branch(call: Call, target: Target) -> Iterator[Launch]:
    tokens, width = call["x"].shape
    yield Launch(
        "residual/add_branch.cc.j2",
        units=tokens,
        args=call.args,
        writes=("out",),
        constants={"width": width},
        work=width,
        team=team_for(width),
    )


KERNELS = (Kernel("_add_branch", "rows", "tuned", _add_branch),)
