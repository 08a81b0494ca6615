"""Sums whose terms cancel, so that rounding a term would spoil them."""

import pytest
import torch
from harness import error_of, for_cases, on


@on("host", "emulated")
@for_cases("gated_delta_rule-bfloat16-1-2-128-32-packed-normalize")
def test_the_delta_rule_with_queries_almost_orthogonal_to_the_keys(case, backend):
    args = next(args for args in case.calls() if args["v"].shape[1] >= 70)
    key = args["k"][:, :1].float()
    q = args["q"].float()
    q -= key * (q * key).sum(-1, keepdim=True) / key.square().sum()
    args["k"][:], args["q"][:], args["has_state"][:] = key, q + key / 500, False
    args["query_start"] = torch.arange(0, 8 * len(args["query_start"]), 8, dtype=torch.int32)
    for name in ("q", "k", "v", "g", "beta"):
        args[name] = args[name][:, : args["query_start"][-1]]
    assert error_of(backend, case.op, args) < case.bound


@on("host", "emulated")
@for_cases("gated_delta_rule-float16")
@pytest.mark.parametrize("length", [1.1, 1.2, 1.3])
def test_the_delta_rule_on_one_token_again_and_again(case, backend, length):
    args = next(args for args in case.calls() if args["v"].shape[1] >= 70)
    for name in ("q", "k", "v"):
        args[name][:] = args[name][:, :1].clone()
    args["k"] *= length / args["k"].norm(dim=-1, keepdim=True)
    args["g"][:], args["beta"][:] = 0, 0.98
    assert error_of(backend, case.op, args) < case.bound
