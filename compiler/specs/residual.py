"""A layer's residual sum, so that a model's layer can be made of microkernels alone."""

from torch import Tensor

from kernmill.compiler.specs.spec import Scalar, op


@op(
    types={"x": "T[tokens, hidden]", "branch": "T[tokens, hidden]", "gate": "T[tokens, 1]"},
    results={"out": "T[tokens, hidden]"},
    dynamic=("tokens",),
    scalars={"scale": Scalar("f32")},
    out_may_be="branch",
)
def _add_branch(
    x: Tensor, branch: Tensor, gate: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    """x + scale * sigmoid(gate) * branch."""
    share = scale if gate is None else scale * gate.float().sigmoid()
    return (x.float() + share * branch.float()).to(x.dtype)
