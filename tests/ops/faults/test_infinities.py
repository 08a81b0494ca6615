"""NaN and infinity reach only the results that depend on them, whatever a kernel pads or masks."""

import math

import pytest
from harness import error_of, for_cases, on

from kernmill._conformance import reference


@on("host", "emulated")
@for_cases(
    *("gated_delta_rule-bfloat16", "gated_delta_rule-float16"),
    *("gated_delta_rule-float16-1-1-72", "gated_delta_rule-bfloat16-1-2-32"),  # Kimi's, Mamba-2.
)
@pytest.mark.parametrize(
    ("name", "value"), [("k", math.nan), ("v", math.inf), ("g", math.inf), ("beta", -math.inf)]
)
def test_the_delta_rule_spoils_no_earlier_token(case, backend, name, value):
    args = next(args for args in case.calls() if args["v"].shape[1] >= 70)
    sound = reference.gated_delta_rule(**{n: reference.exact(v) for n, v in args.items()})
    token = args["v"].shape[1] - 13  # Amid a chunk.
    args[name][-1, token, -1] = value
    result = backend(case.op, args)
    assert reference.error(result[:, :token], sound[:, :token]) < case.bound
    assert not result[-1, token:, -1].isfinite().any()


@on("host", "emulated")
@for_cases("selective_scan-float32")
def test_a_scan_may_forget_at_once(case, backend):
    args = next(case.calls())
    args["A"][3, 2] = -math.inf
    assert error_of(backend, case.op, args) < case.bound
    assert args["states"].isfinite().all()
