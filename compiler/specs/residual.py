"""A layer's residual sum."""

from typing import Annotated

from torch import Tensor

from kernmill.compiler.specs.spec import op


@op(results={"out": "T[tokens, hidden]"}, dynamic=("tokens",), out_may_be="branch")
def _add_branch(
    x: Annotated[Tensor, "T[tokens, hidden]"],
    branch: Annotated[Tensor, "T[tokens, hidden]"],
    gate: Annotated[Tensor | None, "T[tokens, 1]"] = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    """x + scale * sigmoid(gate) * branch."""
    share = scale if gate is None else scale * gate.float().sigmoid()
    return (x.float() + share * branch.float()).to(x.dtype)
