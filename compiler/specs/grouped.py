"""Products with a stack of weights."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.act_quant import rounded
from kernmill.compiler.specs.gemm import check_act_quant, dense
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.moe import by_experts, check_expert_count
from kernmill.compiler.specs.spec import Inference, op


@op(
    results={"out": "T[batch, rows, n]"},
    dynamic=("rows",),
    rules=lambda call: check_act_quant(call, "weight"),
    heavy=True,
)
def batched_linear(
    x: Annotated[Tensor, "T[batch, rows, k]"],
    weight: Annotated[Tensor, "T[batch, n, k]", "pinned", "quantizable"],
    bias: Annotated[Tensor | None, "float[batch, n]"] = None,
    *,
    act_quant: str | None = None,
) -> Tensor:
    """`linear` of x[b], weight[b] and bias[b], for each b."""
    left = rounded(x, weight, act_quant, torch.arange(x.shape[0])[:, None])
    product = left @ dense(weight).float().mT
    return (product if bias is None else product + bias[:, None]).to(x.dtype)


def _grouped_rules(call: Inference) -> None:
    check_expert_count(call, "weight")
    check_act_quant(call, "weight")


@op(results={"out": "T[tokens, choices, n]"}, dynamic=("tokens",), rules=_grouped_rules, heavy=True)
def grouped_linear(
    x: Annotated[Tensor, "T[tokens, k]"],
    weight: Annotated[Tensor, "T[experts, n, k]", "pinned", "quantizable"],
    ids: Annotated[Tensor, "index[tokens, choices]"],
    bias: Annotated[Tensor | None, "float[experts, n]"] = None,
    *,
    act_quant: str | None = None,
) -> Tensor:
    """`linear` of each token with each of the experts that `ids` names. An id of -1 gives zeros."""
    ids = checked(ids, weight.shape[0], "ids", "the id of an expert")
    product = by_experts(x[:, None], weight, ids, bias, act_quant)
    return product.where(ids[..., None] >= 0, 0).to(x.dtype)
