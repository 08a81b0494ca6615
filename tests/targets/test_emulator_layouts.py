"""The emulator's matrix instructions, against layouts that others wrote.

A mistake that a kernel shares with the emulator would pass every other test.
"""

import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import small_kernels
from iree.compiler import ir, passmanager
from iree.compiler.dialects import iree_gpu

from kernmill._emulator import Failure, build
from kernmill.targets import TARGETS

pytestmark = pytest.mark.targets

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "i8": np.int8,
    "f32": np.float32,
    "i32": np.int32,
}


def amd(builtin, operands="Any{a}, Any{b}, Any{c}"):
    operands += ", 0, 0, 0" * builtin.startswith("mfma")
    return f"auto d = __builtin_amdgcn_{builtin}({operands}); __builtin_memcpy(c, &d, sizeof(d));"


def nvidia(primitive, sums="float", more=""):
    return f"{primitive}(*({sums}(*)[4])c, *(u32(*)[4])a, b[0], b[1]{more});"


SIGNED = "true, Any{a}, true, Any{b}, Any{c}, false"
INSTRUCTIONS = {
    ("cuda-sm80", "NV_MMA_SYNC_F32_16x8x16_F16"): nvidia("mma<f16>"),
    ("cuda-sm80", "NV_MMA_SYNC_F32_16x8x16_BF16"): nvidia("mma<bf16>"),
    ("cuda-sm89", "NV_MMA_SYNC_F32_16x8x32_F8E4M3FN"): nvidia("mma_bytes"),
    ("hip-gfx90a", "MFMA_F32_16x16x16_F16"): amd("mfma_f32_16x16x16f16"),
    ("hip-gfx90a", "MFMA_F32_16x16x16_BF16"): amd("mfma_f32_16x16x16bf16_1k"),
    ("hip-gfx90a", "MFMA_F32_16x16x4_F32"): amd("mfma_f32_16x16x4f32"),
    ("hip-gfx90a", "MFMA_I32_16x16x16_I8"): amd("mfma_i32_16x16x16i8"),
    ("hip-gfx942", "MFMA_I32_16x16x32_I8"): amd("mfma_i32_16x16x32_i8"),
    ("hip-gfx942", "MFMA_F32_16x16x32_F8E4M3FNUZ"): amd("mfma_f32_16x16x32_fp8_fp8"),
    ("hip-gfx950", "MFMA_F32_16x16x32_F8E4M3FN"): amd("mfma_f32_16x16x32_fp8_fp8"),
    ("hip-gfx1100", "WMMAR3_F32_16x16x16_F16"): amd("wmma_f32_16x16x16_f16_w32"),
    ("hip-gfx1100", "WMMAR3_F32_16x16x16_BF16"): amd("wmma_f32_16x16x16_bf16_w32"),
    ("hip-gfx1100", "WMMAR3_I32_16x16x16_I8"): amd("wmma_i32_16x16x16_iu8_w32", SIGNED),
    ("hip-gfx1201", "WMMAR4_F32_16x16x16_F16"): amd("wmma_f32_16x16x16_f16_w32_gfx12"),
    ("hip-gfx1201", "WMMAR4_F32_16x16x16_BF16"): amd("wmma_f32_16x16x16_bf16_w32_gfx12"),
    ("hip-gfx1201", "WMMAR4_I32_16x16x16_I8"): amd("wmma_i32_16x16x16_iu8_w32_gfx12", SIGNED),
    ("hip-gfx1201", "WMMAR4_F32_16x16x16_F8E4M3FN"): amd("wmma_f32_16x16x16_fp8_fp8_w32_gfx12"),
}


def whole_numbers(shape, dtype, seed, least=-8):
    """Exact in every dtype, and so are their sums."""
    return np.random.default_rng(seed).integers(least, 9, shape).astype(dtype)


def iree_fragments(name, lanes):
    """For A, B and C: the dtype, and the row and the column of each element of each lane."""
    with ir.Context():
        intrinsic = iree_gpu.MMAIntrinsic[name]
        mma = iree_gpu.MMAAttr.get(intrinsic)
        for operand, dtype in enumerate(mma.abc_element_types):
            attribute = iree_gpu.MMAIntrinsicAttr.get(intrinsic)
            layout = iree_gpu.get_single_subgroup_layout(attribute, operand)
            lane, *inner = np.indices((lanes, *layout.outer, *layout.element))
            places = []
            for axis in (0, 1):
                threads = layout.thread[axis]
                thread = lane // max(layout.tstrides[axis], 1) % threads
                place = (inner[axis] * threads + thread) * layout.element[axis] + inner[2 + axis]
                swapped = operand == 0 and iree_swaps_registers(mma)
                places.append((place.swapaxes(1, 2) if swapped else place).reshape(lanes, -1))
            yield DTYPES[str(dtype)], tuple(places)


def iree_swaps_registers(mma):
    """Whether IREE's lowering exchanges the outer axes of A on the way to the instruction."""
    a, b, c = mma.abc_vector_types
    module = ir.Module.parse(f"""
        func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
          %d = "iree_codegen.inner_tiled"(%a, %b, %c) <{{
            indexing_maps = [{", ".join(["affine_map<() -> ()>"] * 3)}], iterator_types = [],
            kind = {mma}, operandSegmentSizes = array<i32: 2, 1>,
            semantics = #iree_gpu.mma_semantics<distributed = true, opaque = false>
          }}> : ({a}, {b}, {c}) -> {c}
          return %d : {c}
        }}""")
    lowering = passmanager.PassManager.parse("builtin.module(func.func(iree-gpu-lower-ops))")
    lowering.run(module.operation)
    transposes = re.findall(r"vector\.transpose %\w+, (\[.*?\])", str(module))
    assert transposes in ([], ["[1, 0, 2]"])
    return bool(transposes)


def agrees_with_iree(target, name, spoil=lambda a: a):
    matrices, fragments = [], []
    for seed, (dtype, (rows, columns)) in enumerate(iree_fragments(name, TARGETS[target].warp)):
        matrices.append(whole_numbers((rows.max() + 1, columns.max() + 1), dtype, seed))
        fragments.append(matrices[-1][rows, columns])
    a, b, c = (matrix.astype(float) for matrix in matrices)
    operands = {"a": spoil(fragments[0]), "b": fragments[1], "c": fragments[2]}
    sums = small_kernels.run(target, INSTRUCTIONS[target, name], **operands)["c"]
    return np.array_equal(sums, (a @ b + c)[rows, columns])


@pytest.mark.parametrize(("target", "name"), INSTRUCTIONS)
def test_layout_is_irees(target, name):
    assert agrees_with_iree(target, name)


def test_every_matrix_builtin_is_checked():
    builtins = re.compile(r"__builtin_amdgcn_(?:mfma|wmma)_\w+")
    chips = [target for target in TARGETS.values() if target.device == "hip"]
    defined = {name for chip in chips for name in builtins.findall(build.for_host("\n", chip))}
    assert defined == set(builtins.findall("".join(INSTRUCTIONS.values())))


def test_gfx11_needs_its_operands_in_both_halves_of_the_wave():
    def spoil(a):
        a[31, 15] += 1
        return a

    with pytest.raises(Failure, match="the halves of a wave"):
        agrees_with_iree("hip-gfx1100", "WMMAR3_F32_16x16x16_F16", spoil)


def cute(shape, stride, rows):
    """The row and the column of each lane's elements, from a CuTe layout of (lane, element)."""
    offsets = np.tensordot(stride, np.indices(shape), 1).reshape(32, -1, order="F")
    return offsets % rows, offsets // rows


# IREE lacks these instructions. The numbers are those of CUTLASS 4.7's MMA_Traits.
SUMS = cute((4, 8, 2, 2), (32, 1, 16, 8), 16)
BYTES = cute((4, 8, 4, 2, 2), (64, 1, 16, 8, 256), 16), cute((4, 8, 4, 2), (32, 1, 8, 128), 8)
NIBBLES = cute((4, 8, 8, 2, 2), (128, 1, 16, 8, 512), 16), cute((4, 8, 8, 2), (64, 1, 8, 256), 8)
SCALES = cute((2, 2, 8), (8, 0, 1), 16), cute((4, 8), (0, 1), 8)


def test_int8_layout_is_cutlasses():
    a, b = whole_numbers((16, 32), np.int8, 0).view(np.uint8), whole_numbers((8, 32), np.int8, 1)
    c = whole_numbers((16, 8), np.int32, 2)
    body = nvidia("mma_bytes", "int")
    sums = small_kernels.run("cuda-sm80", body, a=a[BYTES[0]], b=b[BYTES[1]], c=c[SUMS])["c"]
    assert np.array_equal(sums, (a.astype(int) @ b.T + c)[SUMS])


def fp4_agrees_with_cutlass(group):
    kind = ml_dtypes.float8_e4m3fn if group == 16 else ml_dtypes.float8_e8m0fnu
    operands, matrices = {"c": np.zeros((32, 4), np.float32)}, []
    for seed, (name, rows) in enumerate([("a", 16), ("b", 8)]):
        codes = np.random.default_rng(seed).integers(0, 16, (rows, 64), np.uint8)
        scales = whole_numbers((rows, 4), np.float32, seed, least=1).astype(kind)
        nibbles = codes[NIBBLES[seed]]
        operands[name] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        operands[f"{name}_scales"] = scales[SCALES[seed][0][:, 0]]
        spread = scales.astype(float).repeat(group, axis=1)[:, :64]
        matrices.append(codes.view(ml_dtypes.float4_e2m1fn).astype(float) * spread)
    body = nvidia(f"mma_fp4<{group}>", more=", *a_scales, *b_scales")
    sums = small_kernels.run("cuda-sm120", body, **operands)["c"]
    return np.array_equal(sums, (matrices[0] @ matrices[1].T)[SUMS])


@pytest.mark.parametrize("group", [16, 32])
def test_fp4_layout_is_cutlasses(group):
    assert fp4_agrees_with_cutlass(group)


def test_wrong_layouts_in_the_emulator_are_caught(monkeypatch, tmp_path):
    """One mistake for each family. None of them touches another family's instructions."""
    mistakes = {
        "word % 2 * 8, word / 2 * 4": "word / 2 * 8, word % 2 * 4",
        "{lane / 16 * 4 + i, lane % 16}": "{lane % 16, lane / 16 * 4 + i}",
        "{2 * i + lane / 16, lane % 16}": "{lane / 16 * 8 + i, lane % 16}",
        "default: return {lane / 16 * 8 + i,": "default: return {2 * i + lane / 16,",
    }
    source = shutil.copytree(build.HERE, tmp_path / "emulator") / "matrices.cc"
    for right, wrong in mistakes.items():
        assert source.read_text().count(right) == 1
        source.write_text(source.read_text().replace(right, wrong))
    monkeypatch.setattr(build, "HERE", source.parent)
    for target, name in INSTRUCTIONS:
        assert not agrees_with_iree(target, name), name
    assert not fp4_agrees_with_cutlass(16)
