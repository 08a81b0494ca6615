"""The disassembly of GPU kernels: their matrix instructions, and no spills in their inner loops."""

import io
import re
import zipfile

import mock_gpu
import pytest
import torch
from backends import artifact_for

import kernmill as km
from kernmill._conformance import cases, prepare
from kernmill._conformance.checks import gpu
from kernmill._conformance.checks._loops import Instruction, inner_loops
from kernmill._conformance.runner import Mismatch
from kernmill._conformance.slice import SLICE
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import TARGETS, toolchain

pytestmark = pytest.mark.targets


def sliced(label, target):
    case = cases.BY_NAME[SLICE[label]]
    return prepare.trials(case, TARGETS[target])[0].artifact, case.op


@pytest.mark.parametrize(
    ("target", "label", "expected"),
    [
        ("cuda-sm80", "decode", r"HMMA\.16816\.F32\.BF16"),
        ("cuda-sm90", "prefill", r"HGMMA\.\w+\.F32\.BF16"),
        ("cuda-sm100", "w8a8", r"IMMA\.16832\.U8\.S8"),
        ("hip-gfx90a", "w8a8", "v_mfma_i32_16x16x16i8"),
        ("hip-gfx942", "prefill", r"v_mfma_f32_\w+bf16"),
        ("hip-gfx950", "moe", r"v_mfma_f32_\w+bf16"),
        ("hip-gfx1100", "decode", "v_wmma_f32_16x16x16_bf16"),
    ],
)
def test_tuned_kernels_hold_their_instruction(target, label, expected):
    found = gpu.instructions(*sliced(label, target), TARGETS[target])
    assert found and all(re.fullmatch(expected, name) for name in found), found


@pytest.mark.parametrize(
    ("target", "format", "expected"),
    [
        ("cuda-sm89", "fp8", r"QMMA\.16832\.F32\.E4M3\.E4M3"),
        ("cuda-sm120", "nvfp4", r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\S*"),
        ("hip-gfx1201", "fp8", "v_wmma_f32_16x16x16_fp8_fp8"),
    ],
)
def test_narrow_floats_are_multiplied_as_they_are(target, format, expected):
    weight = km.quantize(torch.empty(64, 512, device="meta"), format)
    args = {"x": torch.empty(4, 512, device="meta").bfloat16(), "weight": weight}
    artifact, _ = artifact_for("linear", args | {"act_quant": format}, target)
    found = gpu.instructions(artifact, "linear", TARGETS[target])
    assert found and all(re.fullmatch(expected, name) for name in found), found


@pytest.mark.parametrize(
    ("op", "target"), [("_align_blocks", "cuda-sm90"), ("_select_columns", "cuda-sm120")]
)
def test_small_arrays_stay_in_registers(op, target):
    for case in (case for case in cases.CASES if case.op == op):
        artifact = prepare.trials(case, TARGETS[target])[0].artifact
        assert gpu.instructions(artifact, op, TARGETS[target]) == ()  # A spill would raise.


def _generated(x):
    return x.sigmoid().sum(-1)


@pytest.mark.parametrize("name", [n for n, t in TARGETS.items() if t.device in ("cuda", "hip")])
def test_generated_code_is_for_the_chip_and_takes_what_the_plan_passes(name, tmp_path):
    entry = {"op": _generated, "x": "bf16[tokens, 512]", "kernel": "generated"}
    km.compile({"kernels": {"total": entry}}, targets=[name], out=tmp_path)
    artifact, chip = Artifact.read(tmp_path / f"{name}.vmfb"), TARGETS[name].features[0]
    (step,) = artifact.manifest.entries["total"].plan.steps
    image = artifact.member(step.image)
    if name.startswith("hip"):
        assert re.search(rf"amdhsa-[\w-]*-{chip}".encode(), image)
        taken = mock_gpu.declared_arguments(image)[step.kernel]
    else:
        assert f".target {chip}\n" in image.decode()
        taken = re.findall(rf"\.param [^\n]* {step.kernel}_param_\d+", image.decode())
    assert len(taken) == len(step.arguments)


# One loop that keeps SUMS sums in 32 registers, with a matrix instruction or without.
KERNELS = {
    "cuda": """
        extern "C" __global__ __maxnreg__(32) void NAME(float* memory, int n) {
          float* own = memory + threadIdx.x;
          auto multiply = [](float* c, unsigned a) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %4}, {%4},"
                " {%0, %1, %2, %3};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a));
          };""",
    "hip": """
        template <class T> using Four = T __attribute__((ext_vector_type(4)));
        extern "C" __attribute__((global, amdgpu_num_vgpr(32))) void NAME(float* memory, int n) {
          float* own = memory + __builtin_amdgcn_workitem_id_x();
          auto multiply = [](float* c, unsigned a) {
            Four<_Float16> x = _Float16(a);
            Four<float> sums = {c[0], c[1], c[2], c[3]};
            sums = __builtin_amdgcn_mfma_f32_16x16x16f16(x, x, sums, 0, 0, 0);
            for (int i = 0; i < 4; ++i) c[i] = sums[i];
          };""",
}
LOOP = """
          float sums[SUMS];
          _Pragma("unroll") for (int i = 0; i < SUMS; ++i) sums[i] = own[64 * i];
          _Pragma("unroll 1") for (int step = 0; step < n; ++step) {
            if (MATRICES) multiply(sums, step);
            _Pragma("unroll") for (int i = 0; i < SUMS; ++i) sums[i] *= sums[(i + 1) % SUMS];
          }
          _Pragma("unroll") for (int i = 0; i < SUMS; ++i) own[64 * i] = sums[i];
        }
"""


def planted(target, name="mma", sums=8, matrices=True):
    macros = f"#define NAME {name}\n#define SUMS {sums}\n#define MATRICES {int(matrices)}\n"
    return toolchain.compile_kernel(macros + KERNELS[target.device] + LOOP, target)


@pytest.mark.parametrize("name", ["cuda-sm80", "cuda-sm120", "hip-gfx90a", "hip-gfx950"])
def test_the_check_can_fail(name):
    target = TARGETS[name]
    halves, integers = (gpu.claim("mma", f"using X = {x};", target) for x in ("f16", "i8"))
    assert gpu.inspect(planted(target), "mma", halves, target)
    with pytest.raises(Mismatch, match=f"should multiply with {integers}, and has .*(HMMA|f16)"):
        gpu.inspect(planted(target), "mma", integers, target)
    with pytest.raises(Mismatch, match="has no kernel other"):
        gpu.inspect(planted(target), "other", None, target)
    with pytest.raises(Mismatch, match="mma spills"):
        gpu.inspect(planted(target, sums=96), "mma", halves, target)
    with pytest.raises(Mismatch, match="mma spills"):
        gpu.inspect(planted(target, sums=96, matrices=False), "mma", None, target)


@pytest.mark.parametrize(("name", "label"), [("cuda-sm80", "decode"), ("hip-gfx942", "prefill")])
def test_an_artifact_whose_kernel_lost_its_instruction_fails(name, label):
    artifact, op = sliced(label, name)
    step = next(s for s in artifact.manifest.entries[op].plan.steps if "mma" in s.kernel)
    names = zipfile.ZipFile(io.BytesIO(artifact.data)).namelist()
    members = {n: artifact.member(n) for n in names if not n.endswith("manifest.json")}
    members[step.image] = planted(TARGETS[name], step.kernel, matrices=False)
    with pytest.raises(Mismatch, match="has no matrix instruction"):
        gpu.instructions(Artifact.assemble(b"", artifact.manifest, members), op, TARGETS[name])


def test_loops_are_found_by_control_flow():
    """The inner loop has a part out of line, whose jump back spans the whole outer one."""
    steps = [("enter",), ("dot",), ("if", 7), ("dot",), ("if", 2), ("if", 1)]
    steps += [("return", None, False), ("cold",), ("jump", 3, False)]
    code = [Instruction(at, name, "", *rest) for at, (name, *rest) in enumerate(steps)]
    (loop,) = inner_loops(code, lambda instruction: instruction.mnemonic == "dot")
    assert [instruction.address for instruction in loop] == [2, 3, 4, 7, 8]
