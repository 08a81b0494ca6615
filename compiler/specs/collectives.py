"""What `kernmill.distributed` runs among the ranks of one host.

A `link` names the ranks, and holds the addresses of their memory. It counts as written, so that no
compiler drops or reorders these calls. The definitions take torch's default group for it.
"""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import Inference, op
from kernmill.runtime.dtypes import DTYPES

LINK = "i64[ranks+1, 2]"


def _same_dtype(call: Inference) -> None:
    call.dtypes["same"] = call.args["x"].dtype


@op(results={"out": "same[rows, ranks, width]"}, dynamic=("rows", "width"), rules=_same_dtype)
def _all_gather(
    x: Annotated[Tensor, f"{'|'.join(DTYPES)}[rows, width]"],
    link: Annotated[Tensor, LINK, "written"],
) -> Tensor:
    """Each row of every rank's x, side by side."""
    parts = [x.new_empty(x.shape) for _ in link[1:]]
    torch.distributed.all_gather(parts, x.contiguous())
    return torch.stack(parts, 1)


@op(results={"out": "T[..., width]"}, dynamic=("width",), out_may_be="x")
def _all_reduce(
    x: Annotated[Tensor, "T[..., width]"], link: Annotated[Tensor, LINK, "written"]
) -> Tensor:
    """The sum of every rank's x: in f32, in rank order, and rounded once."""
    first, *others = _all_gather.definition(x.reshape(1, -1).float(), link)[0]
    return sum(others, first).reshape(x.shape).to(x.dtype)
