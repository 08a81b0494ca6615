"""The rows that pad a batch may be NaN. They get harmless results, and spoil no others."""

import math

import pytest
import torch
from harness import for_cases, on

from kernmill._conformance.cases import F16, randn
from kernmill._conformance.random_weights import random_weight


@on("host", "emulated")
@for_cases("topk_softmax-float32-4", "select_experts-float32-256", "select_experts-float16-30")
def test_routers_give_them_distinct_experts(case, backend):
    args = next(case.calls())
    logits = args["logits"].repeat(7, 1)
    logits[1], logits[2], logits[3] = math.nan, math.inf, -math.inf
    logits[4, 1:], logits[5, ::2], logits[6, ::2], logits[6, 1::2] = (
        *(-math.nan, math.nan),
        *(math.inf, -math.inf),
    )
    alone = backend(case.op, args)
    weights, ids = backend(case.op, args | {"logits": logits})
    assert torch.equal(weights[:1], alone[0]) and torch.equal(ids[:1], alone[1])
    for row in ids.tolist():
        assert len(set(row) & set(range(logits.shape[1]))) == args["k"], row


@on("host", "emulated")
def test_top_k_ranks_nan_of_either_sign_as_torch_does(backend):
    logits, indices = torch.randn(3, 1500), torch.zeros(3, 100, dtype=torch.int32)
    logits[0, 700], logits[0, 900], logits[1, ::2], logits[1, 1::2] = (math.nan, -math.nan) * 2
    bounds = {"starts": torch.zeros(3).int(), "ends": torch.full((3,), 1500).int()}
    backend("_top_k_indices", {"logits": logits, "indices": indices, **bounds})
    best = logits.argsort(descending=True, stable=True)[:, :100]
    assert torch.equal(indices, best.sort().values.int())


@on("host", "emulated")
@pytest.mark.parametrize(
    ("encoding", "inputs", "mode"),
    [("w8", "tensor_asymmetric", "int8"), ("sparse_fp8", "tensor", "fp8")],
)
def test_they_have_no_part_in_a_scale_that_all_rows_share(backend, encoding, inputs, mode):
    weight = random_weight((40, 200), encoding, inputs=inputs)
    args = {"weight": weight, "bias": randn(F16, 40), "act_quant": mode}
    for rows in (3, 70):
        x = randn(F16, rows, 200)
        x[1] = 0
        expected = backend("linear", args | {"x": x})
        x[1, 7], expected[1] = math.nan, math.nan
        result = backend("linear", args | {"x": x})
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        x[1, 7] = math.inf
        assert not backend("linear", args | {"x": x})[1].isfinite().any()


@on("host", "emulated")
@pytest.mark.parametrize(
    "options",
    [{"format": "int8", "group": 32}, {"format": "int8", "zero_point": True}, {"format": "nvfp4"}],
    ids=["int8", "zero_point", "nvfp4"],
)
def test_codes_that_cannot_be_nan_get_a_scale_that_is(backend, options):
    x, more = randn(F16, 3, 96), {"global_scale": torch.ones(1)} if "nvfp4" in str(options) else {}
    x[1, 70] = math.nan
    scales = backend("quantize_rows", {"x": x} | options | more)[1].float()
    assert scales.isnan().nonzero().tolist() == [[1, 70 * scales.shape[1] // 96]]
