"""Many LoRA adapters in one batch."""

from typing import Annotated

from torch import Tensor

from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.moe import MAX_EXPERTS, by_experts
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError


def _rules(call: Inference) -> None:
    if (adapters := call.sizes["adapters"]) > MAX_EXPERTS:
        raise ArgumentError(f"down: expected at most {MAX_EXPERTS} adapters, got {adapters}")


@op(dynamic=("tokens",), rules=_rules, heavy=True)
def add_lora(
    y: Annotated[Tensor, "T[tokens, n]", "written"],
    x: Annotated[Tensor, "T[tokens, k]"],
    down: Annotated[Tensor, "T[adapters, rank, k]", "pinned"],
    up: Annotated[Tensor, "T[adapters, n, rank]", "pinned"],
    ids: Annotated[Tensor, "index[tokens]"],
    *,
    scale: float = 1.0,
) -> None:
    """Adds scale * up[id] @ down[id] @ x to each row of y, for its own adapter. -1 adds nothing.

    The scaled product with `down` is rounded to x's dtype.
    """
    ids = checked(ids, down.shape[0], "ids", "the id of an adapter")[:, None]
    low = (scale * by_experts(x[:, None], down, ids, None, None)).to(x.dtype)
    delta = by_experts(low, up, ids, None, None)[:, 0]
    y.copy_((y + delta).to(y.dtype).where(ids >= 0, y))
