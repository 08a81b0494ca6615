"""The definitions say what `act_quant` does, and the kernels round each number as they do."""

import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill._conformance import prepare, reference
from kernmill._conformance.cases import CASES
from kernmill._conformance.random_weights import random_weight
from kernmill.compiler.specs import OPS

ROUNDED = [case for case in CASES if case.options.get("act_quant") in ("int8", "fp8")]


def as_rounded(x, weight, act_quant):
    """`weight` stands for the identity matrix."""
    return OPS["linear"].definition(torch.tensor(x), weight, act_quant=act_quant).tolist()


def test_int8_has_a_scale_for_each_token_and_group():
    weight = km.formats.from_int8(torch.eye(4, dtype=torch.int8), torch.ones(4, 2))
    x = [[127, 2.5, 254, 7], [0, 0, -63.5, 0.3]]
    assert as_rounded(x, weight, "int8") == [[127, 2, 254, 8], [0, 0, -63.5, 0.5]]
    assert as_rounded(x, weight, None) == torch.tensor(x).tolist()


def test_a_static_scale_saturates_around_its_zero_point():
    options = {"input_scale": 0.5, "input_zero_point": 27}
    weight = km.formats.from_int8(torch.eye(3, dtype=torch.int8), torch.ones(1), **options)
    assert as_rounded([1.2, 99.0, -99.0], weight, "int8") == [1, 50, -77.5]


def test_fp8_may_round_its_scale_up_to_a_power_of_two():
    codes = torch.eye(3).to(torch.float8_e4m3fn)
    weight = km.formats.from_fp8(codes, torch.ones(1), input_power_of_two=True)
    assert as_rounded([500.0, 17.0, -1.3], weight, "fp8") == [512, 16, -1.25]


def test_mxfp4_rounds_ties_to_even_and_saturates():
    weight = km.quantize(torch.eye(32), "mxfp4")
    x, due = [14, 5, 7, 0.5, -2.4, 10, 1.5, 0.0], [12, 4, 8, 0, -2, 8, 2, 0]
    assert as_rounded(x * 4, weight, "mxfp4") == due * 4


def feels_rounding(args):
    """A query with one key gets its value, however it is rounded."""
    return len(args["x"]) if "x" in args else (args["seq_lens"] > 1).any()


@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_rounding_moves_a_result_by_little(case):
    limits = {"int8": reference.INT8_ACTIVATIONS, "fp8": reference.FP8_ACTIVATIONS}
    limit = limits[mode := case.options["act_quant"]]
    limit *= 2 if (case.op, mode) == ("fused_experts", "fp8") else 1
    for args in filter(feels_rounding, case.calls()):
        rounded = prepare.answers(case, args)
        exact = prepare.answers(case, {n: v for n, v in args.items() if n != "act_quant"})
        assert 0 < reference.error(rounded["out"], exact["out"]) < limit


SCHEMES = [
    ("w8", "int8", "static_asymmetric"),
    ("w8", "int8", "tensor_asymmetric"),
    ("act_order", "int8", None),
    ("awq", "int8", "token"),
    ("block_fp8", "fp8", "power_of_two"),
    ("nvfp4", "nvfp4", "static"),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("encoding", "act_quant", "inputs"), SCHEMES)
def test_each_expert_rounds_by_its_own_scheme(encoding, act_quant, inputs):
    w13, w2 = (random_weight((3, n, 160), encoding, inputs=inputs) for n in (320, 160))
    ids = torch.tensor([[0, 2], [1, -1], [2, 1]], dtype=torch.int32)
    args = torch.randn(3, 160), w13, w2, torch.rand(3, 2), ids
    options = {"act_quant": act_quant, "w13_bias": torch.randn(3, 320)}
    expected = OPS["fused_experts"].definition(*args, **options)
    assert_close(km.ops.fused_experts(*args, **options), expected, rtol=1e-4, atol=1e-4)
