"""Routers: which experts each token goes to."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.moe import check_expert_count
from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError

_SCORINGS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    None: lambda scores: scores,
}


def check_count(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ArgumentError(f"{name}: expected an integer from 1 to {most}, got {value!r}")


def routing_rules(call: Inference) -> None:
    check_expert_count(call, "logits")
    args, experts = call.args, call.sizes["experts"]
    if (scoring := args.get("scoring")) not in tuple(_SCORINGS):
        raise ArgumentError(f"scoring: expected 'softmax', 'sigmoid' or None, got {scoring!r}")
    check_count("groups", groups := args.get("groups", 1), experts)
    if experts % groups:
        raise ArgumentError(f"groups: expected a divisor of {experts}, got {groups}")
    check_count("top_groups", top_groups := args.get("top_groups", 1), groups)
    check_count("group_k", args.get("group_k", 1), min(2, experts // groups))
    k = args["k"] if "k" in args else call.sizes["k"]
    check_count("k", k, experts // groups * top_groups)
    call.sizes["k"] = k


def _best(keys: Tensor, count: int) -> Tensor:
    ranked = keys.masked_fill(keys.isnan(), -math.inf)
    return ranked.argsort(dim=-1, descending=True, stable=True)[..., :count]


@op(results={"weights_out": "f32[..., k]", "ids_out": "i32[..., k]"}, rules=routing_rules)
def select_experts(
    logits: Annotated[Tensor, "T[..., experts]"],
    k: int,
    *,
    scoring: str | None = "softmax",
    bias: Annotated[Tensor | None, "float[experts]"] = None,
    groups: int = 1,
    top_groups: int = 1,
    group_k: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each row's k best experts, best first.

    Experts rank by their score plus `bias`. The lower id wins a tie, and NaN ranks last. Only the
    `top_groups` of `groups` equal runs take part, which rank by the sum of their `group_k` best.
    The weights are the scores, made to sum to one by `renormalize`, times `scale`.
    """
    scores = _SCORINGS[scoring](logits.float())
    by_logits = bias is None and group_k == 1  # Scores saturate and underflow, and logits do not.
    keys = logits.float() if by_logits else scores if bias is None else scores + bias
    grouped = keys.unflatten(-1, (groups, -1))
    kept = _best(grouped.gather(-1, _best(grouped, group_k)).sum(-1), top_groups).sort().values
    size = grouped.shape[-1]
    candidates = (kept[..., None] * size + torch.arange(size, device=kept.device)).flatten(-2)
    ids = candidates.gather(-1, _best(keys.gather(-1, candidates), k))
    weights = scores.gather(-1, ids)
    total = weights.sum(-1, keepdim=True)
    return scale * (weights / total.where(total != 0, 1) if renormalize else weights), ids.int()


@op(results={"weights": "f32[..., k]", "ids": "i32[..., k]"}, rules=routing_rules)
def topk_softmax(
    logits: Annotated[Tensor, "T[..., experts]"], k: int, *, renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    """The k largest probabilities of each row, in falling order, and their experts.

    The lower id wins a tie, and NaN ranks last. `renormalize` makes the k weights sum to one.
    """
    return select_experts.definition(logits, k, renormalize=renormalize)
