"""What the SIMT emulator makes of waves, of conversions and of each target's limits."""

import re

import ml_dtypes
import numpy as np
import pytest
from small_kernels import run

from kernmill._conformance.runners import simt
from kernmill._emulator import Failure
from kernmill.targets import TARGETS
from kernmill.targets.toolchain import programs

pytestmark = pytest.mark.targets

MFMA = "__builtin_amdgcn_mfma_f32_16x16x16f16(Any{z}, Any{z}, Any{z}, 0, 0, 0);"
WMMA = "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Any{z}, Any{z}, Any{z});"
MMA = "{ float c[4] = {}; mma<f16>(c, {}, 0, 0); }"
BARRIER = "__builtin_amdgcn_s_barrier();"


def lanes(target, statements, threads=None):
    """Each thread's `*x`, which starts as its index. Its `z` points to zeros."""
    x = np.arange(threads or TARGETS[target].warp, dtype=np.uint32)[:, None]
    return run(target, statements, threads, x=x, z=np.zeros((len(x), 8), np.uint32))["x"][:, 0]


@pytest.mark.parametrize(
    ("target", "instruction"), [("hip-gfx942", MFMA), ("hip-gfx1100", WMMA), ("cuda-sm90", MMA)]
)
def test_a_matrix_instruction_needs_the_whole_wave_in_one_place(target, instruction):
    half = TARGETS[target].warp // 2
    lanes(target, instruction)
    for otherwise in (";", instruction):
        with pytest.raises(Failure, match="only some lanes reach"):
            lanes(target, f"if (t < {half}) {instruction} else {otherwise}")


def test_mfma_needs_more_than_a_team_of_32():
    with pytest.raises(Failure, match="only some lanes reach"):
        lanes("hip-gfx942", MFMA, threads=32)


@pytest.mark.parametrize(("target", "expected"), [("hip-gfx90a", 0), ("hip-gfx942", 16 * 2**-15)])
def test_only_gfx90a_takes_subnormal_operands_as_zero(target, expected):
    a, b = np.full((64, 4), 2**-15, np.float16), np.ones((64, 4), np.float16)
    call = "__builtin_amdgcn_mfma_f32_16x16x16f16(Any{a}, Any{b}, Any{c}, 0, 0, 0)"
    sums = run(target, f"*(float*)c = {call}[0];", a=a, b=b, c=np.zeros((64, 4), np.float32))
    assert (sums["c"][:, 0] == expected).all()


def test_readfirstlane_takes_only_the_waves_index():
    statements = 'u32 own = t; asm("" : "+v"(own)); *x = __builtin_amdgcn_readfirstlane(own / %d);'
    assert np.array_equal(lanes("hip-gfx942", statements % 64, 128), np.arange(128) // 64)
    with pytest.raises(Failure, match="readfirstlane"):
        lanes("hip-gfx942", statements % 32)


def test_the_halves_of_a_wave_need_the_same_barrier():
    statements = f"if (t < 32) {BARRIER} else {BARRIER}"
    lanes("hip-gfx1201", statements, threads=64)
    with pytest.raises(Failure, match="different barriers"):
        lanes("hip-gfx942", statements)


@pytest.mark.parametrize("target", ["hip-gfx942", "hip-gfx1201"])
def test_permutes_span_a_wave(target):
    wave, t = TARGETS[target].warp, np.arange(128)
    permuted = lanes(target, "*x = __builtin_amdgcn_ds_bpermute(4 * (t + 37), t);", 128)
    assert np.array_equal(permuted, t // wave * wave + (t + 37) % wave)


def test_part_of_a_wave_may_permute_but_not_from_an_idle_lane():
    statements, t = (
        "if (t >= 32) *x = __builtin_amdgcn_ds_bpermute(4 * (t ^ %d), t);",
        np.arange(96),
    )
    assert np.array_equal(lanes("hip-gfx942", statements % 1, 96), np.where(t >= 32, t ^ 1, t))
    with pytest.raises(Failure, match="only some lanes reach"):
        lanes("hip-gfx942", statements % 32)


def assembly(statements, folder):
    """What clang makes of statements on `x` for an AMD chip."""
    source, text = folder / "kernel.c", folder / "kernel.s"
    source.write_text(f"void kernel(unsigned* x) {{ {statements} }}")
    chip = "--target=amdgcn-amd-amdhsa", "-mcpu=gfx1201", "-nogpulib", "-nostdinc"
    programs.zig("clang", *chip, "-O1", "-S", source, "-o", text)
    return text.read_text()


@pytest.mark.parametrize(
    "call", ["perm(0x77665544, 0x33221100, 0x01060304)", "cvt_pkrtz(1.0009f, -70000.0f)"]
)
def test_a_builtin_gives_the_constant_that_clang_folds_it_to(call, tmp_path):
    statements = f"*x = __builtin_bit_cast(unsigned, __builtin_amdgcn_{call});"
    (folded,) = re.findall(r"v_mov_b32\w* v\d+, (0x\w+)", assembly(statements, tmp_path))
    assert lanes("hip-gfx1201", statements)[0] == int(folded, 16)


def test_dpp_reads_the_lanes_that_clangs_assembly_names(tmp_path):
    statements = "*x = __builtin_amdgcn_mov_dpp(*x, 0x39, 15, 15, 1);"
    (named,) = re.findall(r"quad_perm:\[(.*?)\]", assembly(statements, tmp_path))
    expected = np.arange(32).reshape(8, 4)[:, list(map(int, named.split(",")))]
    assert np.array_equal(lanes("hip-gfx1201", statements), expected.ravel())


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("hip-gfx942", ml_dtypes.float8_e4m3fnuz), ("hip-gfx950", ml_dtypes.float8_e4m3fn)],
)
def test_fp8_conversions_are_those_of_ml_dtypes(target, dtype):
    codes = np.arange(256, dtype=np.uint32)[:, None]
    exact = codes.astype(np.uint8).view(dtype).astype(np.float32)
    steps = np.unique(exact[np.isfinite(exact)])
    ties = np.resize((steps[1:] + steps[:-1]) / 2, (256, 1))
    floats = np.hstack([exact, ties, np.nextafter(ties, 1e3), np.nextafter(ties, -1e3)])
    statements = """
        *(float*)wide = __builtin_amdgcn_cvt_pk_f32_fp8(*wide, false)[0];
        const float* f = (float*)floats;
        *narrow = __builtin_amdgcn_cvt_pk_fp8_f32(f[0], f[1], 0, false);
        *narrow = __builtin_amdgcn_cvt_pk_fp8_f32(f[2], f[3], *narrow, true);"""
    got = run(target, statements, 256, wide=codes, floats=floats, narrow=codes)
    assert np.array_equal(got["wide"].view(np.float32), exact, equal_nan=True)
    narrowed, expected = got["narrow"].view(dtype), floats.astype(dtype)
    assert np.array_equal(narrowed.astype(float), expected.astype(float), equal_nan=True)


@pytest.mark.parametrize(
    ("has", "lacks", "statements"),
    [
        ("cuda-sm89", "cuda-sm86", "float c[4] = {}; mma_bytes(c, {}, 0, 0);"),
        ("cuda-sm120", "cuda-sm100", "float c[4] = {}; mma_fp4<16>(c, {}, 0, 0, 0, 0);"),
        ("hip-gfx942", "hip-gfx90a", "__builtin_amdgcn_cvt_pk_f32_fp8(0, false);"),
        ("hip-gfx1100", "hip-gfx1201", WMMA),
    ],
)
def test_an_instruction_exists_only_where_the_chip_has_it(has, lacks, statements):
    lanes(has, statements)
    with pytest.raises(Failure, match="error: "):
        lanes(lacks, statements)


def test_shared_memory_is_limited_by_the_target_with_static_variables_counted():
    most, x = TARGETS["cuda-sm86"].shared_bytes, np.zeros((32, 1), np.uint32)
    statements = "\nSHARED int own[4];"
    run("cuda-sm86", statements, shared_bytes=most - 16, x=x)
    run("cuda-sm80", statements, shared_bytes=most, x=x)
    with pytest.raises(Failure, match="more shared memory"):
        run("cuda-sm86", statements, shared_bytes=most, x=x)


def test_static_shared_memory_starts_poisoned_and_is_guarded():
    statements = (
        "\nSHARED __attribute__((aligned(1024))) u32 memory[64];\n*x = (&memory[0])[t + %d];"
    )
    assert (lanes("hip-gfx942", statements % 0) == 0xFFFFFFFF).all()
    with pytest.raises(Failure, match="READ of size 4"):
        lanes("hip-gfx942", statements % 1)


def test_without_a_compiler_the_runner_gives_that_reason(monkeypatch, tmp_path):
    assert simt.runner(TARGETS["hip-gfx942"]).evidence == "emulated"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs g++" in simt.runner(TARGETS["hip-gfx942"])
