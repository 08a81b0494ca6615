"""A layer's residual sum."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Kernel, Launch, team_for


def _add_branch(call: Call, target: Target) -> Iterator[Launch]:
    tokens, width = call["x"].shape
    template, team = "residual/add_branch.cc.j2", team_for(width)
    yield call.launch(template, tokens, constants={"width": width}, work=width, team=team)


KERNELS = (Kernel("_add_branch", "rows", "tuned", _add_branch),)
