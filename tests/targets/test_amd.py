"""AMD's kernels in the emulator: each matrix instruction, and what sets the chips apart."""

import itertools
from functools import partial

import backends
import pytest
import torch

from kernmill import _emulator as emulator
from kernmill import formats
from kernmill._conformance import cases, prepare
from kernmill._conformance.cases import BF16, E4M3, F16, FP8, INT4, INT8, case
from kernmill._conformance.cases.attention import ALL_OPTIONS, SCALES, _attention, paged_attention
from kernmill._conformance.cases.common import Named
from kernmill._conformance.cases.compat.attention import _split_attention
from kernmill._conformance.cases.compat.formats import _scaled_linear
from kernmill._conformance.cases.gemm import linear
from kernmill._conformance.cases.moe import fused_experts
from kernmill._conformance.checks.gpu import instructions
from kernmill._conformance.runner import Mismatch
from kernmill.targets import TARGETS, amd
from kernmill.templates.attention.config import Problem
from kernmill.templates.attention.mma import hip

DECODE, MIXED = Named("decode", [[300, 0, 17]]), Named("mixed", [[(1, 140), (35, 36)]])
W8A8 = {"act_quant": "int8", "rows": (3, 20, 70)}  # One tile of the GEMV, both, and the GEMM.
DELTA = cases.BY_NAME["gated_delta_rule-float16-1-1-40-24-stateless-scale-strided"]
KIMI = cases.BY_NAME["gated_delta_rule-float16-1-1-72-136-packed-normalize-by_channel"]
MAMBA2 = cases.BY_NAME["gated_delta_rule-bfloat16-1-2-32-64-packed-mamba2-narrow_states"]
BLOCK_FP8 = case(_scaled_linear, BF16, 24, 330, "block_fp8", rows=(13, 40))
INDEXER = case(cases.indexer_scores, BF16, 20, 64, 16, fp8=True, bound=1e-5)
RUNS = [  # Each with the end of its instruction's name.
    ("gfx90a", "16i8", case(linear, BF16, 40, 333, ("int8", None, False), **W8A8)),
    ("gfx90a", "bf16_1k", BLOCK_FP8),
    ("gfx90a", "x4f32", case(paged_attention, BF16, 4, 1, 96, 16, DECODE, **SCALES)),
    ("gfx942", "32_fp8_fp8", BLOCK_FP8),
    ("gfx942", "32_i8", case(linear, F16, 40, 200, "sparse_int8", **W8A8)),
    ("gfx942", "_f16", case(linear, F16, 270, 1090, bias=True, rows=(3, 70), strided=True)),
    ("gfx942", "_bf16", case(_attention, BF16, "paged", 40, 1, 576, 16, DECODE, latent=512)),
    ("gfx942", "_f16", case(paged_attention, F16, 5, 1, 256, 16, MIXED, **ALL_OPTIONS)),
    ("gfx950", "_fp8", case(fused_experts, BF16, 128, 64, FP8, act_quant="fp8", tokens=(3, 50))),
    ("gfx950", "_f16", DELTA),
    ("gfx942", "_f16", KIMI),
    ("gfx1100", "_bf16", MAMBA2),
    ("gfx1100", "_bf16", case(_attention, BF16, "paged", 16, 1, 576, 16, DECODE, latent=512)),
    *((chip, "_bf16", INDEXER) for chip in ("gfx942", "gfx1100", "gfx1201")),
    ("gfx1100", "_bf16", BLOCK_FP8),
    ("gfx1100", "_f16", case(linear, F16, 140, 200, "sparse_f16", strided=True, rows=(3, 70))),
    ("gfx1103", "_iu8", case(linear, BF16, 40, 333, INT8, **W8A8)),
    ("gfx1151", "_f16", case(_split_attention, BF16, 2, 1, 192, 16, E4M3)),
    ("gfx1201", "_fp8", BLOCK_FP8),
    ("gfx1201", "_iu8", case(linear, BF16, 40, 333, INT8, **W8A8)),
    ("gfx1201", "_bf16", case(fused_experts, BF16, 128, 128, INT4, tokens=(3, 50))),
    ("gfx1201", "_bf16", case(paged_attention, BF16, 4, 1, 256, 16, MIXED)),
]


def emulated(chip, op, args, **options):
    artifact, values = backends.artifact_for(op, args, f"hip-{chip}")
    return emulator.run(artifact, op, values, **options)


@pytest.mark.targets
@pytest.mark.parametrize(("chip", "instruction", "case"), RUNS, ids=str)
def test_matrix_kernels_match_the_reference(chip, instruction, case):
    target = TARGETS[f"hip-{chip}"]
    for trial in prepare.trials(case, target):
        trial.attempt(emulator.run)
    found = instructions(trial.artifact, case.op, target)
    assert any(name.endswith(instruction) for name in found), found


@pytest.mark.targets
@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_every_fp8_code_keeps_its_meaning_in_both_operands(chip):
    """On gfx942 the same bits are half the number, minus zero is NaN, and NaN is 240."""
    codes = torch.zeros(256, 4, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) % 4] = torch.arange(256, dtype=torch.uint8)
    matrix = codes.view(E4M3)
    weight = formats.from_fp8(matrix, torch.ones(1))
    args = {"x": matrix, "x_scale": torch.full((256, 1, 1), 2.0**-4), "weight": weight}
    result = emulated(chip, "_scaled_linear", args | {"out_dtype": "bf16"})
    expected = (matrix.float() @ matrix.float().T / 16).to(BF16)  # Eight bits hold any product.
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.targets
def test_gfx90a_keeps_attention_weights_that_are_subnormal_in_f16():
    """Every 16th key outweighs the others, whose values are all that there is to sum."""
    keys, values = torch.zeros(2, 4, 16, 1, 16, dtype=F16)
    keys[:, 0, 0, 0], values[:, 1:] = 11, 1000
    args = {
        "q": torch.ones(1, 1, 16, dtype=F16),
        "k_cache": keys,
        "v_cache": values,
        "block_table": torch.arange(4, dtype=torch.int32)[None],
        "seq_lens": torch.tensor([64], dtype=torch.int32),
        "scale": 1.0,
    }
    expected = keys[..., 0].flatten().float().softmax(0) @ values.view(64, 16).float()
    result = emulated("gfx90a", "paged_attention", args)
    torch.testing.assert_close(result[0, 0].float(), expected, rtol=2e-3, atol=0)


@pytest.mark.targets
@pytest.mark.parametrize("rows", [3, 70])
def test_gfx90a_multiplies_numbers_that_are_subnormal_in_f16(rows):
    """Whole multiples of the least number, so that the sums are exact."""
    small, large = (torch.randint(-9, 10, (n, 64)) for n in (rows, 48))
    for x, weight in ((small * 2.0**-24, large * 64.0), (small * 64.0, large * 2.0**-24)):
        result = emulated("gfx90a", "linear", {"x": x.half(), "weight": weight.half()})
        assert torch.equal(result, (x @ weight.T).half())


@pytest.mark.targets
def test_one_generation_of_wmma_fails_with_the_lanes_of_the_other():
    def edit(source):
        lanes = "half = member() % 2, sum = member() % 16 / 2"
        return source.replace(lanes, "half = member() % 16 / 8, sum = member() % 8")

    (trial,) = prepare.trials(case(linear, F16, 16, 64, rows=(16,)), TARGETS["hip-gfx1100"])
    trial.attempt(emulator.run)
    with pytest.raises(Mismatch):
        trial.attempt(partial(emulator.run, edit=edit))


@pytest.mark.parametrize("target", amd.TARGETS, ids=lambda target: target.name)
def test_attention_fits_shared_memory_for_every_usual_head(target):
    heads = [(size, size, "rows") for size in range(8, 513, 8)] + [(576, 512, "latent")]
    for (*sizes, layout), mixed, dtype in itertools.product(heads, (False, True), ("f16", "fp8")):
        shape = Problem(32, 1, *sizes, 16, mixed, dtype, layout)
        assert not list(hip.unmet(shape, target)), shape
        assert hip.config(shape, target).team % target.warp == 0
