"""Joins the results of attention over two sets of keys."""

import math
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import op


def merge_facts(lse: str) -> dict[str, Any]:
    rows = "T[tokens, heads, value_size]"
    return {
        "types": {"x": rows, "x_lse": lse, "y": rows, "y_lse": lse},
        "results": {"out": rows, "lse_out": lse},
        "result_flags": {"lse_out": "return_lse"},
        "dynamic": ("tokens",),
        "out_may_be": "x",
    }


@op(**merge_facts("f32[tokens, heads]"))
def merge_attention(
    x: Tensor, x_lse: Tensor, y: Tensor, y_lse: Tensor, *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over two sets of keys together, from the result and the LSE of each.

    A side whose LSE is infinite has no keys, and its values are ignored. If neither has any, the
    result is `x`, and its LSE -inf.
    """
    lses = torch.stack([x_lse, y_lse])
    lses = lses.masked_fill(lses.isinf(), -math.inf)
    is_empty, shares = lses.isinf()[..., None], lses.softmax(0)[..., None]
    out = (shares * torch.stack([x, y])).masked_fill(is_empty, 0).sum(0)
    out = torch.where(is_empty.all(0), x, out.to(x.dtype))
    return (out, lses.logsumexp(0)) if return_lse else out
