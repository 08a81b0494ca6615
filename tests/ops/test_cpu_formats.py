"""The CPU's decoders, to the precision of f32: whole strips, several pieces, and ragged edges."""

import backends
import pytest
import torch
from backends import TIERS
from torch.testing import assert_close

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.random_weights import random_weight

ROWS = (1, 2, 3, 4, 5, 7, 8, 11, 17, 100)

# Each way of unpacking codes and of scaling sums, at least once.
DECODERS = [
    ("int2", None, 1100),
    ("int2_fine", "int8", 1100),
    ("int3", "int8", 1100),
    ("q3_k", "int8", 1040),
    ("q4_k", None, 1024),
    ("q5_k", "int8", 1024),
    ("q6_k", "int8", 1024),
    ("gptq8", "int8", 1100),
    ("nvfp4", None, 1040),
    ("mxfp4", "int8", 1100),
    ("iq4_nl", None, 1100),
    ("iq4_nl", "int8", 1100),
    ("nf4", None, 1100),
    ("sparse_f16", None, 1100),
    ("sparse_fp8", None, 1102),
    ("sparse_int8", "int8", 1100),
]


def whole_steps(rows, k, group):
    """Activations that int8 holds exactly, with another scale in each group."""
    steps = torch.randint(-127, 128, (rows, k)).float()
    steps[:, ::group] = 127
    return steps * 2.0 ** torch.randint(-8, -4, (rows, k))[:, torch.arange(k) // group]


def error_of(backend, x, weight, act_quant):
    y = backend("linear", {"x": x, "weight": weight, "act_quant": act_quant})
    return reference.error(y, reference.exact(x) @ reference.exact(weight).T)


@pytest.mark.parametrize("backend", TIERS, indirect=True)
@pytest.mark.parametrize(("encoding", "act_quant", "k"), DECODERS)
def test_decoder(backend, encoding, act_quant, k):
    weight = random_weight((90, k), encoding)
    for rows in ROWS:
        x = whole_steps(rows, k, weight._type.act_group)
        assert error_of(backend, x, weight, act_quant) < 2e-6, rows

    if act_quant:  # Every product is as large as it can be, and those of a row have one sign.
        for name, buffer in zip(weight._type.parts, weight.buffers, strict=True):
            if name in ("codes", "high"):
                buffer.fill_(0x77 if encoding == "mxfp4" else 0xFF)
        for rows in (2, 18):
            x = torch.tensor([127.0, -127.0]).repeat(k, rows // 2).T.contiguous()
            assert error_of(backend, x, weight, act_quant) < 2e-6, rows


@pytest.mark.parametrize(("encoding", "act_quant"), [("iq4_nl", "int8"), ("nf4", None)])
def test_the_portable_kernel_reads_a_table(encoding, act_quant):
    weight, x = random_weight((20, 100), encoding), whole_steps(5, 100, 32)
    assert error_of(backends.cpu(TIERS[0], "plain"), x, weight, act_quant) < 2e-6


@pytest.mark.parametrize("backend", TIERS, indirect=True)
@pytest.mark.parametrize(("encoding", "k"), [("int2", 1100), ("q6_k", 1024), ("nvfp4", 1040)])
def test_floats_keep_their_precision_at_any_size(backend, encoding, k):
    """On AVX2 they are cut into bytes, by a scale that suits the largest of a span."""
    weight = random_weight((90, k), encoding)
    for size in (1e-28, 1, 1e28):
        x = size * torch.randn(2, k)
        x[1, ::97] *= 1000
        assert all(error_of(backend, row[None], weight, None) < 2e-6 for row in x), size
    just_below = (
        torch.randint(2, (1, k)) * 3.9999998 - 1.9999999
    )  # They round up to a power of two.
    assert error_of(backend, just_below, weight, None) < 2e-6

    x = torch.randn(4, k)
    x[1, 5], x[2, -1], x[3] = torch.inf, torch.nan, 0
    y = backend("linear", {"x": x, "weight": weight})
    assert y[0].isfinite().all() and not y[1:3].isfinite().any() and not y[3].any()


@pytest.mark.parametrize("encoding", ["q5_k", "nvfp4", "iq4_nl", "nf4"])
def test_each_expert_has_its_own_part_of_every_array(encoding):
    weights = {
        name: random_weight((3, n, 256), encoding) for name, n in (("w13", 512), ("w2", 256))
    }
    for tokens in (1, 40):
        ids = torch.randint(3, (tokens, 2), dtype=torch.int32)
        args = {
            "x": torch.randn(tokens, 256),
            "topk_weights": torch.rand(tokens, 2),
            "topk_ids": ids,
        }
        exact = {name: reference.exact(value) for name, value in (args | weights).items()}
        y = km.ops.fused_experts(**args, **weights)
        assert reference.error(y, reference.fused_experts(**exact)) < 2e-6


@pytest.mark.parametrize("backend", TIERS, indirect=True)
def test_every_fp8_code_is_decoded(backend):
    codes = torch.arange(256, dtype=torch.uint8).diag().view(torch.float8_e4m3fn)
    weight, expected = km.formats.from_fp8(codes, torch.ones(1)), codes.float().diag()
    for rows in (1, 20):
        y = backend("linear", {"x": torch.ones(rows, 256), "weight": weight})
        assert_close(y, expected.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("encoding", "act_quant"), [("q6_k", "int8"), ("sparse_bf16", None)])
def test_the_best_tier_builds_on_any_host(encoding, act_quant):
    x, weight = torch.ones(1, 256).bfloat16(), random_weight((64, 256), encoding)
    args = {"x": x, "weight": weight, "act_quant": act_quant}
    artifact, _ = backends.artifact_for("linear", args, "x86-avx512")
    assert artifact.manifest.entries["linear"].choices[0].kernel == "vector"
