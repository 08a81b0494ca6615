"""The CPU kernels' machine code: their instructions, their registers, and their dot units."""

import importlib
from pathlib import Path

import backends
import pytest

from kernmill._conformance.cases import BF16, DECODE, INT4, MIXED, linear, paged_attention
from kernmill._conformance.checks import _tools, cpu
from kernmill._conformance.runner import Mismatch
from kernmill.targets import TARGETS, toolchain

pytestmark = pytest.mark.targets
CALLS = {
    "dense": ("linear", linear, (BF16, 128, 512), {}),
    "w4a8": ("linear", linear, (BF16, 128, 512, INT4), {"act_quant": "int8"}),
    "decode": ("paged_attention", paged_attention, (BF16, 8, 2, 128, 16, DECODE), {}),
    "prefill": ("paged_attention", paged_attention, (BF16, 4, 1, 128, 16, MIXED), {"scale": 0.2}),
}


def artifact_of(label, target):
    op, make, args, options = CALLS[label]
    return backends.artifact_for(op, next(make(*args, **options)), target)[0]


@pytest.mark.parametrize(
    ("target", "label", "expected"),
    [
        ("x86-amx", "dense", {"vdpbf16ps", "tdpbf16ps"}),
        ("x86-amx", "w4a8", {"vpdpbusd", "tdpbsud"}),
        ("x86-amx", "prefill", {"tdpbf16ps"}),
        ("x86-avx512", "dense", {"vdpbf16ps"}),
        ("x86-avx512vnni", "w4a8", {"vpdpbusd"}),
        ("x86-avxvnni", "w4a8", {"vpdpbusd"}),
        ("x86-avx512f", "w4a8", {"vpmaddubsw"}),
        ("x86-avx2", "w4a8", {"vpmaddubsw", "(spills)"}),
        ("arm-i8mm", "dense", {"bfdot", "bfmmla"}),
        ("arm-i8mm", "w4a8", {"usdot", "usmmla"}),
        ("arm-i8mm", "decode", {"bfdot"}),
        ("arm-neon", "dense", {"fmla"}),
        ("arm-neon", "w4a8", {"sdot"}),
        ("arm-neon", "prefill", {"fmla"}),
    ],
)
def test_a_kernel_has_its_instructions_and_keeps_its_registers(target, label, expected):
    found = cpu.instructions(artifact_of(label, target), CALLS[label][0], TARGETS[target])
    assert set(found) == expected


def test_a_kernel_without_its_instruction_is_caught():
    artifact = artifact_of("w4a8", "x86-avx512vnni")
    with pytest.raises(Mismatch, match="has no vpmaddubsw"):
        cpu.instructions(artifact, "linear", TARGETS["x86-avx2"])


@pytest.mark.parametrize(("target", "claim"), [("x86-avx512", "vfmadd"), ("arm-neon", "fmla")])
def test_more_sums_than_registers_are_caught(target, claim):
    def binary(sums):
        source = f"""
            using V = float __attribute__((ext_vector_type(4)));
            void microkernel(V* out, const V* x, long depth) {{
              V sums[{sums}] = {{}};
              for (long i = 0; i < depth; ++i, x += {sums})
                _Pragma("unroll") for (int n = 0; n < {sums}; ++n) sums[n] += x[n] * x[n];
              _Pragma("unroll") for (int n = 0; n < {sums}; ++n) out[n] = sums[n];
            }}"""
        return toolchain.compile_kernel(source, TARGETS[target])

    assert cpu.inspect(claim, binary(8), TARGETS[target]) == [claim]
    with pytest.raises(Mismatch, match="microkernel spills"):
        cpu.inspect(claim, binary(40), TARGETS[target])


@pytest.mark.parametrize("name", ["x86-avx512", "arm-i8mm", "arm-neon"])
def test_the_gemm_loop_keeps_the_dot_units_busy(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    dot_units = importlib.import_module("benchmarks.cpu.dot_units")
    target, mca, model = TARGETS[name], _tools.llvm("mca"), dot_units.MODELS[name][0]
    claim, loop = dot_units.gemm_loop(target, "int8")
    assert dot_units.estimate(mca, claim, loop, target, model).busy >= dot_units.GOAL

    first = next(each for each in loop if each.mnemonic == claim)
    one_chain = [first if each.mnemonic == claim else each for each in loop]
    assert dot_units.estimate(mca, claim, one_chain, target, model).busy < dot_units.GOAL
