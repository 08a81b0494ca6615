"""What sets NVIDIA's other chips apart from sm_90: their limits, and the instructions they lack."""

import itertools
from dataclasses import replace
from functools import partial

import backends
import pytest
import torch

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import formats
from kernmill._conformance import prepare
from kernmill._conformance.cases import BF16, CASES, E4M3, F16, FP8, INT8, case
from kernmill._conformance.cases.attention import ALL_OPTIONS, _attention, paged_attention
from kernmill._conformance.cases.common import Named
from kernmill._conformance.cases.compat.attention import _split_attention
from kernmill._conformance.cases.compat.formats import _scaled_linear
from kernmill._conformance.cases.gemm import linear
from kernmill._conformance.cases.moe import fused_experts
from kernmill._conformance.checks.gpu import instructions
from kernmill._conformance.runners import native
from kernmill._jit import eager
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.passes.select import kernel_for, select
from kernmill.compiler.specs import OPS
from kernmill.runtime.artifact.manifest import SMS
from kernmill.runtime.expr import evaluate
from kernmill.targets import TARGETS, nvidia
from kernmill.templates.attention import mma
from kernmill.templates.attention.config import Problem
from kernmill.templates.symbolic import to_expr

DECODE, MIXED = Named("decode", [[300, 0, 17]]), Named("mixed", [[(1, 140), (35, 36)]])
RUNS = [
    # fp8 without its instructions.
    ("cuda-sm80", case(linear, BF16, 24, 200, FP8, act_quant="fp8", rows=(3, 40))),
    ("cuda-sm80", case(linear, F16, 24, 200, "sparse_fp8", act_quant="fp8", rows=(3, 40))),
    ("cuda-sm80", case(_scaled_linear, BF16, 24, 330, "block_fp8", rows=(13, 40))),
    ("cuda-sm80", case(paged_attention, BF16, 4, 1, 64, 16, DECODE, k_scale=0.7, v_scale=3.0)),
    # Split-K of unequal lengths, and bytes on the tensor cores.
    ("cuda-sm80", case(linear, F16, 140, 1570, bias=True, rows=(70, 0), strided=True)),
    ("cuda-sm89", case(linear, BF16, 20, 1600, INT8, act_quant="int8", bias=True, rows=(40,))),
    ("cuda-sm89", case(fused_experts, BF16, 128, 64, FP8, act_quant="fp8", tokens=(3, 50))),
    # Heads that warps share out, and 99 KiB of shared memory.
    ("cuda-sm89", case(paged_attention, BF16, 4, 1, 128, 16, MIXED)),
    ("cuda-sm89", case(paged_attention, BF16, 3, 1, 256, 16, MIXED, **ALL_OPTIONS)),
    ("cuda-sm89", case(paged_attention, F16, 5, 1, 200, 16, DECODE, return_lse=True)),
    ("cuda-sm90", case(paged_attention, BF16, 20, 1, 256, 16, DECODE)),
    ("cuda-sm89", case(paged_attention, F16, 2, 1, 160, 16, DECODE)),
    ("cuda-sm89", case(_split_attention, BF16, 2, 1, 256, 8)),
    ("cuda-sm80", case(_split_attention, F16, 2, 1, 192, 16, E4M3)),
    ("cuda-sm120", case(_attention, BF16, "paged", 40, 1, 576, 16, DECODE, latent=512)),
    ("cuda-sm120", case(paged_attention, F16, 2, 1, 512, 16, MIXED)),
]
SPLIT_BY_SMS = [
    ("cuda-sm80", case(linear, F16, 140, 1570, bias=True, rows=(70,))),
    ("cuda-sm89", case(paged_attention, BF16, 4, 1, 128, 16, MIXED)),
    ("cuda-sm89", case(paged_attention, F16, 2, 1, 160, 16, DECODE)),
]


def emulated(target, op, args):
    artifact, values = backends.artifact_for(op, args, target)
    return emulator.run(artifact, op, values)


@pytest.mark.targets
@pytest.mark.parametrize(("target", "case"), RUNS, ids=str)
def test_mma_kernels_match_the_reference(target, case):
    for trial in prepare.trials(case, TARGETS[target]):
        assert trial.artifact.manifest.entries[case.op].choices[0].kernel == "mma"
        assert instructions(trial.artifact, case.op, TARGETS[target])
        trial.attempt(emulator.run)


@pytest.mark.targets
@pytest.mark.parametrize("sms", [1, 5, 300])
@pytest.mark.parametrize(("target", "case"), SPLIT_BY_SMS, ids=str)
def test_results_hold_for_any_count_of_sms(target, case, sms):
    for trial in prepare.trials(case, TARGETS[target]):
        trial.attempt(partial(emulator.run, sms=sms))


@pytest.mark.parametrize("shape", [(4096, 4096), (2560, 9728)], ids=str)
def test_one_kernel_serves_each_count_of_rows_on_each_count_of_sms(shape):
    target, weight = TARGETS["cuda-sm90"], km.quantize(torch.empty(shape, device="meta"), "int4")
    x = torch.empty(1, shape[1], dtype=BF16, device="meta")
    values = list(prepare.in_order("linear", {"x": x, "weight": weight}).values())
    function = eager.specialize(OPS["linear"], values)[0](target)
    (call,) = select(read(function, trace(function, target)), target).graph.steps
    gemms = [each for each in kernel_for(call, target, None)[0].launches(call, target) if each.form]
    counts = {each.form: (to_expr(each.when * each.units), each.cluster) for each in gemms}
    for rows, sms in itertools.product((1, 9, 17, 129, 700, 5000), (1, 77, 78, 113, 114, 132, 144)):
        known = {str(call["x"].rows): rows, SMS: sms}
        grids = {form: evaluate(units, known) for form, (units, _) in counts.items()}
        (form,) = filter(grids.get, grids)
        cluster = counts[form][1]
        assert grids[form] % cluster == 0
        assert rows <= 16 or grids[form] <= max(sms, cluster)  # Persistent blocks make one wave.


@pytest.mark.targets
def test_a_trigger_before_the_wait_is_caught():
    args = {"x": torch.ones(1, 64), "weight": torch.ones(64)}
    artifact, values = backends.artifact_for("rms_norm", args, "cuda-sm90")
    with pytest.raises(emulator.Failure, match="before the kernel's own wait"):
        emulator.run(artifact, "rms_norm", values, lambda text: text.replace("  pdl_wait();", ""))


@pytest.mark.parametrize("target", nvidia.TARGETS, ids=lambda target: target.name)
def test_attention_fits_every_chip_with_heads_of_up_to_512_and_mla(target):
    sizes = itertools.product(range(8, 513, 24), repeat=2)
    heads = [*((*pair, "rows") for pair in sizes), (576, 512, "latent")]
    for (key, value, layout), mixed, cached in itertools.product(heads, (0, 1), ("bf16", "fp8")):
        shape = Problem(32, 1, key, value, 16, mixed, cached, layout)
        assert not list(mma.unmet(shape, target))
        assert mma.config(shape, target).scratch < target.shared_bytes


def test_heads_too_long_for_shared_memory_get_the_reason():
    shape = Problem(2, 1, 1024, 1024, 16, False, "bf16")
    assert list(mma.unmet(shape, TARGETS["cuda-sm89"])) == [
        "needs more shared memory for such heads than cuda-sm89 has"
    ]


@pytest.mark.targets
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_software_widens_every_fp8_number_exactly(dtype):
    """Each row of the weight has one code, and each of a word's four places gets its turn."""
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(4)
    matrix = torch.zeros(1024, 4, dtype=torch.uint8)
    matrix[torch.arange(1024), torch.arange(1024) % 4] = codes
    weight = formats.from_fp8(matrix.view(E4M3), torch.ones(1))
    result = emulated("cuda-sm80", "linear", {"x": torch.ones(1, 4, dtype=dtype), "weight": weight})
    expected = codes.view(E4M3).to(dtype)
    torch.testing.assert_close(result[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.targets
def test_software_rounds_to_fp8_as_torch_does_but_saturates():
    """Every bf16 number, which includes all ties, and the f32 numbers on each side of it."""
    bits = (torch.arange(1 << 16, dtype=torch.int32) << 16) + torch.tensor([[-1], [0], [1]]).int()
    k, v = bits.view(torch.float32).view(2, -1, 1, 1024)
    caches = torch.zeros(2, 1, len(k), 1, 1024, dtype=E4M3)
    args = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1]}
    emulated("cuda-sm80", "write_kv", args | {"slots": torch.arange(len(k))})
    actual, expected = caches.flatten(), torch.cat([k, v]).flatten().clamp(-448, 448).to(E4M3)
    is_number = ~expected.isnan()
    assert torch.equal(actual.isnan(), ~is_number)
    assert torch.equal(actual.view(torch.uint8)[is_number], expected.view(torch.uint8)[is_number])


@pytest.fixture
def sm80_on_h100(monkeypatch):
    """An sm_80 cubin does not load there, so the same source and launches are built for it."""
    twin = replace(TARGETS["cuda-sm80"], name="cuda-sm80-h100", arch="sm_90", features=("sm_90",))
    monkeypatch.setitem(TARGETS, twin.name, twin)
    return twin


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_sm80_kernels_on_an_h100(case, sm80_on_h100, gpu):
    trials = prepare.trials(case, sm80_on_h100)
    gpu.compiled()
    for trial in trials:
        trial.attempt(partial(native.on_device, "cuda:0"))
