"""Small ops that engines call around a model."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.collectives import LINK
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError


@op(results={"out": "T[..., chosen]"})
def _select_columns(
    x: Annotated[Tensor, "T[..., columns]"], order: Annotated[Tensor, "index[chosen]"]
) -> Tensor:
    """x[..., order], with zeros for -1."""
    order = checked(order, x.shape[-1], "order", "a column of x")
    return torch.where(order >= 0, x[..., order], 0)


@op(results={"out": "u8[chosen, bytes]"}, dynamic=("rows", "chosen"))
def _select_rows(
    x: Annotated[Tensor, "u8[rows, bytes]"], order: Annotated[Tensor, "index[chosen]"]
) -> Tensor:
    """x[order], with zeros for -1."""
    return torch.cat((x, x.new_zeros(1, x.shape[1])))[checked(order, len(x), "order", "a row of x")]


@op(dynamic=("seqs",))
def _penalize(
    logits: Annotated[Tensor, "T[seqs, vocabulary]", "written"],
    in_prompt: Annotated[Tensor, "bool[seqs, vocabulary]"],
    in_output: Annotated[Tensor, "bool[seqs, vocabulary]"],
    penalties: Annotated[Tensor, "float[seqs]"],
) -> None:
    """Where either mask is set, divide a positive logit by its row's penalty, or else multiply."""
    x, factors = logits.float(), torch.where(in_prompt | in_output, penalties.float()[:, None], 1)
    logits.copy_(torch.where(x > 0, x / factors, x * factors))


def _top_k_rules(call: Inference) -> None:
    if type(each := call.args["rows_each"]) is not int or each < 1:
        raise ArgumentError(f"rows_each: expected a positive integer, got {each!r}")
    call.equal(call.sizes["seqs"] * each, call.sizes["rows"], "logits: expected {} rows, got {}")


@op(dynamic=("rows", "columns", "seqs"), rules=_top_k_rules)
def _top_k_indices(
    logits: Annotated[Tensor, "T[rows, columns]"],
    indices: Annotated[Tensor, "i32[rows, k]", "written"],
    ends: Annotated[Tensor, "index[seqs]"],
    starts: Annotated[Tensor | None, "index[seqs]"] = None,
    rows_each: int = 1,
) -> None:
    """The places of the k largest logits of each row's range, from its start, in rising order.

    Of equal logits the first wins, and -1 fills what is left. A sequence has `rows_each` rows, of
    which each but the last ends one column before the next.
    """
    indices.fill_(-1)
    for row, values in enumerate(logits):
        seq, later = row // rows_each, rows_each - 1 - row % rows_each
        values = values[0 if starts is None else int(starts[seq]) : max(int(ends[seq]) - later, 0)]
        best = values.argsort(descending=True, stable=True)[: indices.shape[1]]
        indices[row, : len(best)] = best.sort().values


@op(dynamic=("count",))
def _broadcast(
    x: Annotated[Tensor, "u8[count]", "written"], link: Annotated[Tensor, LINK, "written"]
) -> None:
    """Give every rank the first one's x."""
    torch.distributed.broadcast(x, 0)
