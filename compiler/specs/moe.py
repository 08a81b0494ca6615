"""The experts' layer."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.act_quant import rounded
from kernmill.compiler.specs.gemm import check_act_quant, dense
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.rows import gated_activation
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError

MAX_EXPERTS = 4096


def check_expert_count(call: Inference, name: str) -> None:
    if (experts := call.sizes["experts"]) > MAX_EXPERTS:
        raise ArgumentError(f"{name}: expected at most {MAX_EXPERTS} experts, got {experts}")


def by_experts(
    x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None, mode: str | None
) -> Tensor:
    """Each of x's rows, [tokens, choices, k], through the linear layer of its expert."""
    product = torch.einsum(
        "tck,tcnk->tcn", rounded(x, weight, mode, ids), dense(weight)[ids].float()
    )
    return product if bias is None else product + bias[ids]


def _experts_rules(call: Inference) -> None:
    check_expert_count(call, "w13")
    check_act_quant(call, "w13", "w2")
    assert gated_activation.rules
    gated_activation.rules(call)


@op(
    results={"out": "T[tokens, hidden]"},
    dynamic=("tokens",),
    out_may_be="x",
    rules=_experts_rules,
    heavy=True,
)
def fused_experts(
    x: Annotated[Tensor, "T[tokens, hidden]"],
    w13: Annotated[Tensor, "T[experts, 2*inner, hidden]", "pinned", "quantizable"],
    w2: Annotated[Tensor, "T[experts, hidden, inner]", "pinned", "quantizable"],
    topk_weights: Annotated[Tensor, "float[tokens, k]"],
    topk_ids: Annotated[Tensor, "index[tokens, k]"],
    *,
    activation: str = "silu",
    act_quant: str | None = None,
    w13_bias: Annotated[Tensor | None, "float[experts, 2*inner]"] = None,
    w2_bias: Annotated[Tensor | None, "float[experts, hidden]"] = None,
    expert_map: Annotated[Tensor | None, "index[all_experts]"] = None,
    gate: str = "first",
) -> Tensor:
    """The weighted sum of each token's experts, each a gated MLP with w13 = [gate; up].

    `expert_map` turns an id into an index of w13 and w2. An id or index of -1 adds nothing.
    `activation` and `gate`, which may give w13's rows another order, are `gated_activation`'s.
    """
    experts = (w13 if expert_map is None else expert_map).shape[0]
    ids = checked(topk_ids, experts, "topk_ids", "the id of an expert")
    if expert_map is not None:
        mapped = expert_map[ids].where(ids >= 0, -1)
        ids = checked(mapped, w13.shape[0], "expert_map", "an index of w13")
    first = by_experts(x[:, None], w13, ids, w13_bias, act_quant)
    hidden = gated_activation.definition(first, activation, gate=gate)
    if act_quant:  # A scale for the whole tensor covers only the rows that have an expert.
        hidden = hidden.where(ids[..., None] >= 0, 0)
    second = by_experts(hidden, w2, ids, w2_bias, act_quant)
    return (second * topk_weights[..., None]).where(ids[..., None] >= 0, 0).sum(1).to(x.dtype)


@op(results={"out": "T[tokens, hidden]"}, dynamic=("tokens",))
def sum_experts(
    x: Annotated[Tensor, "T[tokens, k, hidden]"],
    weights: Annotated[Tensor | None, "float[tokens, k]"] = None,
) -> Tensor:
    """The sum of each token's k rows, each times its weight."""
    rows = x.float() if weights is None else x.float() * weights[..., None]
    return rows.sum(1).to(x.dtype)
