"""A layer's residual sum."""

import torch

from kernmill._conformance.cases.common import BF16, F32, Calls, case, randn


def _add_branch(dtype: torch.dtype, hidden: int, gated: bool = False) -> Calls:
    for tokens in (3, 1, 0):
        x, branch = randn(dtype, 2, tokens, hidden)
        gate = randn(dtype, tokens, 1, scale=2) if gated else None
        yield {"x": x, "branch": branch, "gate": gate, "scale": 0.22}


CASES = [case(_add_branch, F32, 64), case(_add_branch, BF16, 1101, gated=True, strided=True)]
