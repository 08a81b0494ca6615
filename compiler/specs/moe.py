"""The experts' layer."""

from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.act_quant import rounded
from kernmill.compiler.specs.gemm import check_act_quant, dense
from kernmill.compiler.specs.indices import checked
from kernmill.compiler.specs.rows import ACTIVATIONS, check_choice, gated_activation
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
    if call.args["gate"] is None:
        check_choice(call, "activation", ACTIVATIONS)
    else:
        assert gated_activation.rules
        gated_activation.rules(call)
    rows = call.sizes["inner"] * (1 if call.args["gate"] is None else 2)
    why = "w2's columns, or twice as many with a gate"
    call.equal(rows, call.sizes["projected"], f"w13: expected {{}} rows, which are {why}, got {{}}")


@op(
    results={"out": "T[tokens, hidden]"},
    dynamic=("tokens",),
    out_may_be="x",
    rules=_experts_rules,
    heavy=True,
)
def fused_experts(
    x: Annotated[Tensor, "T[tokens, hidden]"],
    w13: Annotated[Tensor, "T[experts, projected, hidden]", "pinned", "quantizable"],
    w2: Annotated[Tensor, "T[experts, hidden, inner]", "pinned", "quantizable"],
    topk_weights: Annotated[Tensor, "float[tokens, k]"],
    topk_ids: Annotated[Tensor, "index[tokens, k]"],
    *,
    activation: str = "silu",
    act_quant: str | None = None,
    w13_bias: Annotated[Tensor | None, "float[experts, projected]"] = None,
    w2_bias: Annotated[Tensor | None, "float[experts, hidden]"] = None,
    expert_map: Annotated[Tensor | None, "index[all_experts]"] = None,
    gate: str | None = "first",
    alpha: float = 1.702,
    limit: float = 7.0,
    weights_on_input: bool = False,
) -> Tensor:
    """The weighted sum of each token's experts, each a gated MLP with w13 = [gate; up].

    `expert_map` turns an id into an index of w13 and w2. An id or index of -1 adds nothing.
    `activation`, `alpha`, `limit` and `gate`, which may give w13's rows another order, are
    `gated_activation`'s. With `gate=None`, w13 is the up projection alone. `weights_on_input`
    scales what each expert is given, and not what it gives.
    """
    experts = (w13 if expert_map is None else expert_map).shape[0]
    ids = checked(topk_ids, experts, "topk_ids", "the id of an expert")
    if expert_map is not None:
        mapped = expert_map[ids].where(ids >= 0, -1)
        ids = checked(mapped, w13.shape[0], "expert_map", "an index of w13")
    shares = topk_weights[..., None]
    first = by_experts(x[:, None], w13, ids, None, act_quant) * (shares if weights_on_input else 1)
    first = first if w13_bias is None else first + w13_bias[ids]
    if gate is None:
        hidden = ACTIVATIONS[activation](first)
    else:
        hidden = gated_activation.definition(first, activation, gate=gate, alpha=alpha, limit=limit)
    if act_quant:  # A scale for the whole tensor covers only the rows that have an expert.
        hidden = hidden.where(ids[..., None] >= 0, 0)
    second = by_experts(hidden, w2, ids, w2_bias, act_quant) * (1 if weights_on_input else shares)
    return second.where(ids[..., None] >= 0, 0).sum(1).to(x.dtype)


@op(results={"out": "T[tokens, hidden]"}, dynamic=("tokens",))
def sum_experts(
    x: Annotated[Tensor, "T[tokens, k, hidden]"],
    weights: Annotated[Tensor | None, "float[tokens, k]"] = None,
) -> Tensor:
    """The sum of each token's k rows, each times its weight."""
    rows = x.float() if weights is None else x.float() * weights[..., None]
    return rows.sum(1).to(x.dtype)
