"""The quantizers by the engines' names, against torch's casts and torchao."""

import pytest
import torch
from tensors import sliced
from torch.nn import functional

import kernmill as km
from kernmill import ops
from kernmill._conformance.cases import BF16, E4M3, F16, randn
from kernmill.compat import sglang, vllm
from kernmill.compiler.specs import OPS

I8, U8, I32 = torch.int8, torch.uint8, torch.int32
SCALE = torch.tensor([0.0123])


def fp8(x):
    return x.clamp(-448, 448).to(E4M3)


def same(actual, expected):
    assert actual.dtype == expected.dtype and torch.equal(actual.float(), expected.float())


def nearly_same(actual, expected, share=0.01):
    """Where a rounding comes before the codes' own, a few of them may be the next."""
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, atol=1, rtol=0.126)
    assert (actual != expected).sum() <= share * actual.numel()


def rows(dtype, tokens, columns):
    x = sliced(dtype, tokens, columns, scale=3)
    x[2:3] = 0
    return x


def like(x, dtype):
    return torch.ones(x.shape).to(dtype)


def peaks(x, group=None):
    return x.float().abs().unflatten(-1, (-1, group or x.shape[-1])).amax(-1)


def over(x, scales):
    return x.float() / scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)


@pytest.mark.parametrize(
    ("shape", "group_shape", "blocks"),
    [
        ((), None, (1, 1)),
        ((6,), (1, -1), (6, 1)),
        ((96,), (-1, 1), (1, 96)),
        ((2, 3), None, (2, 3)),
        ((2, 3), (3, 32), (2, 3)),
    ],
)
def test_static_fp8(call, shape, group_shape, blocks):
    x, scale = rows(BF16, 6, 96), torch.rand(shape) / 50 + 0.005
    x[0, :2], out = torch.tensor([torch.inf, -3e38]), like(x, E4M3)
    call(vllm.static_scaled_fp8_quant, out, x, scale, group_shape)
    each = torch.kron(scale.view(blocks), torch.ones(6 // blocks[0], 96 // blocks[1]))
    same(out, fp8(x.float() * (1 / each)))


def test_dynamic_fp8_for_the_tensor(call):
    x, scale = rows(BF16, 300, 96), torch.ones(1)
    call(vllm.dynamic_scaled_fp8_quant, like(x[:0], E4M3), x[:0], scale)
    assert scale == 1
    call(vllm.dynamic_scaled_fp8_quant, out := like(x, E4M3), x, scale)
    same(scale, peaks(x.flatten()) / 448)
    same(out, fp8(x.float() * (1 / scale)))


def test_dynamic_fp8_for_each_token_rounds_as_a_division_does(call):
    for x in (rows(BF16, 0, 520), rows(BF16, 500, 520), randn(BF16, 500, 520, scale=3)):
        out, scales, limit = like(x, E4M3), torch.ones(len(x), 1), torch.tensor(10.5)
        call(vllm.dynamic_per_token_scaled_fp8_quant, out, x, scales, limit)
        same(scales, (peaks(x).minimum(limit) / 448).clamp(min=1 / (448 * 512)))
        same(out, fp8(over(x, scales)))


@pytest.mark.parametrize("azp", [None, torch.tensor([-54], dtype=I32)])
def test_static_int8(call, azp):
    x = rows(F16, 5, 67)
    x[0, :2] = torch.tensor([torch.inf, -6e4])
    call(vllm.static_scaled_int8_quant, out := like(x, I8), x, SCALE, azp)
    same(out, ((x.float() * (1 / SCALE)).round() + (azp or 0)).clamp(-128, 127).to(I8))


def test_dynamic_int8(call):
    x, scales = rows(F16, 5, 67), torch.ones(5, 1)
    call(vllm.dynamic_scaled_int8_quant, out := like(x, I8), x, scales, None)
    same(scales, peaks(x) / 127)
    same(out, over(x, scales).nan_to_num().round().to(I8))


def test_dynamic_int8_with_azp(call):
    x, scales, azp = rows(F16, 6, 67), torch.ones(6, 1), torch.ones(6, 1, dtype=I32)
    x[3], x[4], x[5] = -1.75, x[4] + 100, x[5] - 100
    call(vllm.dynamic_scaled_int8_quant, out := like(x, I8), x, scales, azp)
    low, high = x.float().aminmax(dim=1, keepdim=True)
    varied = (low < high).flatten()
    same(scales[varied], ((high - low) / 255)[varied])
    same(azp[varied], (-128 - low / scales).round().int()[varied])
    nearly_same(out[varied], (over(x, scales).round() + azp).clamp(-128, 127)[varied])
    torch.testing.assert_close(((out - azp) * scales)[~varied], x.float()[~varied])


def test_results_may_have_spare_rows_or_other_leading_axes():
    x, limit = randn(BF16, 6, 520), torch.tensor(10.5)
    found = [(torch.ones(n, 520).to(E4M3), torch.ones(n, 1)) for n in (6, 17)]
    for out, scales in found:
        vllm.dynamic_per_token_scaled_fp8_quant(out, x, scales, limit)
    for exact, padded in zip(*found, strict=True):
        same(padded[:6], exact)
        assert padded[6:].float().eq(1).all()
    x, out, scales = randn(F16, 6, 67), torch.ones(2, 3, 67, dtype=I8), torch.ones(6, 1)
    vllm.dynamic_scaled_int8_quant(out, x, scales, None)
    same(out.view(6, 67), over(x, scales).round().to(I8))
    with pytest.raises(km.ArgumentError, match=r"out: expected .* viewed as \[6, 67\]"):
        vllm.dynamic_scaled_int8_quant(out[:1], x, scales, None)
    with pytest.raises(km.ArgumentError, match=r"out: expected .* viewed as \[6, 67\]"):
        vllm.dynamic_scaled_int8_quant(torch.ones(6, 2 * 67, dtype=I8), x, scales, None)


def group_scales(x, group, top, ue8m0):
    scales = peaks(x, group).clamp(min=1e-10) / top
    return scales.clamp(min=1e-10).double().log2().ceil().exp2().float() if ue8m0 else scales


@pytest.mark.parametrize(("group", "ue8m0"), [(128, False), (512, True)])
def test_fp8_in_groups_with_scales_by_rows_or_columns(call, group, ue8m0):
    for x in (rows(BF16, 0, 2560), rows(BF16, 7, 2560), randn(BF16, 7, 2560)):
        for scales in (torch.ones(len(x), 2560 // group), torch.ones(2560 // group, 8).T[: len(x)]):
            out = like(x, E4M3)
            call(vllm.per_token_group_quant_fp8, x, out, scales, group, 1e-10, -448.0, 448.0, ue8m0)
            torch.testing.assert_close(
                scales, group_scales(x, group, 448, ue8m0), atol=0, rtol=2e-7
            )
            same(out, fp8(over(x, scales)))


def test_int8_in_groups_truncates(call):
    x, scales = randn(F16, 7, 192), torch.ones(7, 3)
    call(vllm.per_token_group_quant_int8, x, out := like(x, I8), scales, 64, 1e-10, -128.0, 127.0)
    same(scales, group_scales(x, 64, 127, False))
    same(out, over(x, scales).to(I8))


def test_packed_exponents(call):
    x, packed = rows(BF16, 7, 5 * 128), torch.ones(2, 8, dtype=I32).T[:7]
    out = like(x, E4M3)
    call(vllm.per_token_group_quant_8bit_packed, x, out, packed, 128, 1e-10, -448.0, 448.0)
    scales = group_scales(x, 128, 448, True)
    same(packed.contiguous().view(U8), functional.pad(scales.log2() + 127, (0, 3)).to(U8))
    same(out, fp8(over(x, scales)))


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def test_silu_and_mul_quant(call):
    x, out = rows(BF16, 7, 400), torch.ones(7, 200).to(E4M3)
    call(vllm.silu_and_mul_quant, out, x, SCALE)
    nearly_same(out, fp8(silu_and_mul(x).float() * (1 / SCALE)), 0.002)


def test_masked_silu_and_mul_quant_leaves_the_idle_rows(call):
    x, counts = randn(BF16, 3, 6, 512), torch.tensor([2, 0, 6], dtype=I32)
    y, busy = silu_and_mul(x), (torch.arange(6) < counts[:, None])[..., None]
    out, scales = like(y, E4M3), torch.ones(3, 2, 6).mT
    call(
        vllm.persistent_masked_m_silu_mul_quant,
        x.where(busy, torch.nan),
        counts,
        out,
        scales,
        False,
    )
    torch.testing.assert_close(scales, group_scales(y, 128, 448, False).where(busy, 1))
    nearly_same(out, fp8(over(y, scales).where(busy, 1)), 0.002)


def normed(x, weight):
    return functional.rms_norm(x.float(), weight.shape, eps=1e-2).to(weight.dtype) * weight


@pytest.mark.parametrize("added", [False, True])
def test_norm_and_static_fp8(call, added):
    x, residual, weight = rows(BF16, 7, 264), rows(BF16, 7, 264), randn(BF16, 264)
    total, out = x + residual, like(x, E4M3)
    if added:
        call(vllm.fused_add_rms_norm_static_fp8_quant, out, x, residual, weight, SCALE, 1e-2)
        same(residual, total)
    else:
        call(vllm.rms_norm_static_fp8_quant, out, total, weight, SCALE, 1e-2)
    nearly_same(out, fp8(normed(total, weight).float() * (1 / SCALE)), 0.002)


def test_norm_and_int8_for_each_token(call):
    x, residual, weight = rows(BF16, 7, 264), rows(BF16, 7, 264), randn(BF16, 264)
    total, out, scales = x.float() + residual, like(x, I8), torch.ones(7, 1)
    call(vllm.rms_norm_dynamic_per_token_quant, out, x, weight, scales, 1e-2, None, residual)
    same(residual, total.to(BF16))
    torch.testing.assert_close(scales, (peaks(normed(total, weight)) / 127).clamp(min=2**-23))
    nearly_same(out, over(normed(total, weight), scales).round(), 0.002)


def test_norm_and_fp8_for_each_block(call):
    x, weight, limit = randn(BF16, 7, 1152), randn(BF16, 1152), torch.tensor([4.0])
    y = normed(x, weight)
    expected = peaks(y, 128).minimum(limit) / 448
    for transposed, scales in (
        (False, torch.ones(7, 9)),
        (True, torch.ones(9, 7).T),
        (True, torch.ones(7, 9)),
    ):
        out = like(x, E4M3)
        call(
            vllm.rms_norm_per_block_quant,
            out,
            x,
            weight,
            scales,
            1e-2,
            limit,
            None,
            128,
            transposed,
        )
        torch.testing.assert_close(
            scales.as_strided((7, 9), (1, 7)) if transposed else scales, expected
        )
        nearly_same(out, fp8(over(y, expected)), 0.002)


def test_fusing_changes_no_bit():
    x, weight, residuals = (
        randn(BF16, 9, 264),
        randn(BF16, 264),
        randn(BF16, 9, 264).repeat(2, 1, 1),
    )
    fused = ops.quantize_rows(x, "fp8", norm_weight=weight, residual=residuals[0])
    apart = ops.quantize_rows(ops.rms_norm(x, weight, residual=residuals[1]), "fp8")
    for actual, expected in (*zip(fused, apart, strict=True), residuals):
        same(actual, expected)


def test_a_norm_with_a_residual_and_a_quantizer_in_one_artifact():
    def step(x, residual, weight):
        return ops.quantize_rows(ops.rms_norm(x, weight, residual=residual), "fp8")

    x, weight = randn(BF16, 9, 264), randn(BF16, 264)
    residuals = randn(BF16, 9, 264).repeat(2, 1, 1)
    joined, apart = km.jit(step)(x, residuals[0], weight), step(x, residuals[1], weight)
    for actual, expected in (*zip(joined, apart, strict=True), residuals):
        same(actual, expected)


def test_sglang_int8_is_offset():
    x = rows(BF16, 5, 67)
    codes, scales = sglang.per_token_quant_int8_cpu(x)
    torch.testing.assert_close(scales, peaks(x)[:, 0].clamp(min=1e-7) / 127, atol=0, rtol=2e-7)
    same(codes, (over(x, scales[:, None]).round() + 128).to(U8))


def fp4_outputs(tokens, columns, scale_rows):
    scales = torch.full((scale_rows, -(-columns // 64)), 0x01010101, dtype=I32)
    return torch.ones(tokens, columns // 2, dtype=U8), scales


def test_fp4_is_torchao_s():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    x, factor = randn(BF16, 131, 80), torch.tensor(256.0)
    scales, codes = nvfp4_quantize(x, per_tensor_scale=1 / factor)
    for swizzled in (True, False):
        out, found = fp4_outputs(131, 80, 256)
        found = found if swizzled else torch.ones(131, 5, dtype=U8)
        vllm.scaled_fp4_quant(out, x, found, factor, swizzled)
        same(out, codes)
        same(
            found.view(U8).flatten(),
            (to_blocked(scales) if swizzled else scales).view(U8).flatten(),
        )


def test_fp4_ties_go_to_the_even_code(call):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x = functional.pad(torch.cat((ties, -ties)), (0, 64)).to(BF16)[None]
    out, scales = torch.ones(1, 40, dtype=U8), torch.ones(1, 5, dtype=U8)
    call(vllm.scaled_fp4_quant, out, x, scales, torch.ones(()), False)
    assert out.numpy().tobytes().hex() == "20426476a8caecfe" + "00" * 32
    assert scales.view(E4M3).float().tolist() == [[1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    "name",
    [
        "silu_and_mul_nvfp4_quant",
        "scaled_fp4_experts_quant",
        "silu_and_mul_scaled_fp4_experts_quant",
    ],
)
def test_gated_and_experts_fp4(call, name):
    x, factors, starts = randn(BF16, 140, 160), torch.tensor([97.1]), []
    y = silu_and_mul(x) if "silu" in name else x
    if "experts" in name:
        factors = torch.tensor([97.1, 1.1, 33.7])
        starts = torch.tensor([[0, 130, 130, 137], [0, 256, 256, 384]], dtype=I32).unbind()
    results = fp4_outputs(140, y.shape[1], 384)
    expected = [t.view(U8).clone() for t in results]
    OPS["_quantize_swizzled"].definition(y, expected[0], expected[1].view(-1), factors, *starts)
    call(getattr(vllm, name), *results, x, factors, *starts)
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.view(U8) != wanted).double().mean() < 0.002
    room = results[1][:256] if starts else results[1][:255]
    with pytest.raises(km.ArgumentError, match=r"scales has room for|expected at least 2048 bytes"):
        call(getattr(vllm, name), results[0], room, x, factors, *starts)


def test_what_is_not_implemented_is_refused():
    x, scales = torch.ones(2, 96), torch.ones(2, 2)
    out = like(x, E4M3)
    with pytest.raises(km.UnsupportedError, match="float8_e4m3fnuz"):
        vllm.static_scaled_fp8_quant(like(x, torch.float8_e4m3fnuz), x, SCALE)
    with pytest.raises(km.UnsupportedError, match="range"):
        vllm.per_token_group_fp8_quant(x, out, scales, 48, 1e-10, -100.0, 448.0, False)
    with pytest.raises(km.UnsupportedError, match="after a norm, a group of"):
        vllm.rms_norm_per_block_quant(out, x, x[0], scales, 1e-6, None, None, 48, False)
    with pytest.raises(km.ArgumentError, match="scale: expected one value, a group_shape"):
        vllm.static_scaled_fp8_quant(out, x, scales[0])
    with pytest.raises(km.ArgumentError, match=r"group_shape: expected divisors of \[2, 96\]"):
        vllm.static_scaled_fp8_quant(out, x, scales, [1, 40])  # Not groups of 48.
    assert out.float().eq(1).all()
