"""The engines' matrix products, against float64 products of the decoded operands."""

import gguf
import pytest
import torch

import kernmill as km
from kernmill._conformance import packers, reference
from kernmill.compat import sglang, vllm

F16, BF16, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
N, K = 48, 256
pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


@pytest.fixture
def call(call):
    """Gives an adapter's result, or else its first argument."""
    return lambda function, *args: args[0] if (found := call(function, *args)) is None else found


def codes(dtype, *shape):
    return (torch.randn(shape) * 40).clamp(-128, 127).to(dtype)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 40


def assert_product(result, x, weight, bias=0, limit=None):
    expected = x.double() @ weight.double().T + bias
    assert reference.error(result, expected) < (limit or reference.TOLERANCE[result.dtype])


@pytest.mark.parametrize(("dtype", "out"), [(torch.int8, F16), (E4M3, BF16)])
def test_cutlass_scaled_mm(call, dtype, out):
    b, bias = codes(dtype, N, K), torch.randn(N).to(out)
    for m, per_token, per_channel in (1, 1, 1), (70, 1, 0), (5, 0, 1), (70, 0, 0), (0, 1, 1):
        a = codes(dtype, m, 2 * K)[:, :K]
        sa, sb = scales(m, 1) if per_token else scales(1), scales(1, N) if per_channel else scales()
        c = call(
            vllm.cutlass_scaled_mm, torch.empty(m, N + 8, dtype=out)[:, :N], a, b.T, sa, sb, bias
        )
        assert_product(c, a.float() * sa, b.float() * sb.view(-1, 1), bias)


def test_cutlass_scaled_mm_in_blocks(call):
    b, sb = codes(E4M3, 144, 320), scales(2, 3)
    for m in (1, 3, 150):
        a, sa = codes(E4M3, m, 320), scales(3, m).T
        c = call(vllm.cutlass_scaled_mm, torch.empty(m, 144, dtype=BF16), a, b.T, sa, sb.T, None)
        x = a.float() * sa.repeat_interleave(128, 1)[:, :320]
        assert_product(c, x, b.float() * torch.kron(sb, torch.ones(128, 128))[:144, :320])


def test_cutlass_scaled_mm_azp(call):
    b, sb, bias = codes(torch.int8, N, K), scales(N), torch.randn(N).half()
    sums = b.sum(1, dtype=torch.int32)
    for m in (2, 70):
        a, sa, azp = codes(torch.int8, m, K), scales(m, 1), torch.randint(-128, 128, (m, 1)).int()
        for zero, adjustment, given in (azp, sums, azp), (-77, -77 * sums, None):
            args = torch.empty(m, N, dtype=F16), a, b.T, sa, sb, adjustment, given, bias
            assert_product(
                call(vllm.cutlass_scaled_mm_azp, *args),
                (a.int() - zero) * sa,
                b * sb[:, None],
                bias,
            )


def test_cutlass_scaled_fp4_mm(call):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

    def operand(rows):
        dense = torch.randn(rows, 160)
        overall = nv.per_tensor_amax_to_scale(dense.abs().max())
        made = nv.NVFP4Tensor.to_nvfp4(dense, per_tensor_scale=overall)
        swizzled = nv.to_blocked(made.scale).view(-1, 12)
        return made.qdata, swizzled, overall, made.dequantize(torch.float32)

    b, b_sf, gb, weight = operand(40)
    for m in (3, 130):
        a, a_sf, ga, x = operand(m)
        d = call(
            vllm.cutlass_scaled_fp4_mm, torch.empty(m, 40, dtype=F16), a, b, a_sf, b_sf, ga * gb
        )
        assert_product(d, x, weight)
    with pytest.raises(km.ArgumentError, match="A_sf: expected 3072 contiguous bytes"):
        vllm.cutlass_scaled_fp4_mm(d, a, b, b_sf, b_sf, ga)


@pytest.mark.parametrize("dtype", [torch.int8, E4M3, BF16])
def test_sparse(call, dtype):
    b, sb, bias = packers.two_of_four(40, 160, dtype), scales(40), torch.randn(40).bfloat16()
    kept, meta = vllm.cutlass_sparse_compress(b)
    assert (kept.dtype, kept.shape, meta.dtype, meta.shape) == (
        dtype,
        (40, 80),
        torch.uint8,
        (40, 20),
    )
    assert torch.equal(kept.double().sum(1), b.double().sum(1))
    for m in (2, 70):
        a, sa, out = codes(dtype, m, 160), scales(m, 1), torch.empty(m, 40, dtype=BF16)
        c = call(vllm.cutlass_scaled_sparse_mm, out, a, kept, meta, sa, sb, bias)
        assert_product(c, a.float() * sa, b.float() * sb[:, None], bias)


def test_sparse_in_whole_tiles_is_packed(call):
    b, sb, a, sa = (
        packers.two_of_four(N, K, torch.int8),
        scales(N),
        codes(torch.int8, 2, K),
        scales(1),
    )
    kept, meta = vllm.cutlass_sparse_compress(b)
    assert (kept.dim(), len(kept), kept.nbytes, meta.nbytes) == (3, N, N * K // 2, N * K // 8)
    c = call(
        vllm.cutlass_scaled_sparse_mm, torch.empty(2, N, dtype=F16), a, kept, meta, sa, sb, None
    )
    assert_product(c, a * sa, b * sb[:, None])


@pytest.mark.parametrize(("n", "k", "group"), [(40, 96, 32), (8, 192, 64)])
def test_awq(call, n, k, group):
    tensors, weight = packers.awq(n, k, group)
    args = tensors["qweight"], tensors["scales"], tensors["qzeros"]
    assert torch.equal(call(vllm.awq_dequantize, *args, 0, 0, 0), weight.T.half())
    for m in (1, 40, 0):
        x = torch.randn(m, k).half()
        assert_product(call(vllm.awq_gemm, x, *args, 8), x, weight)


@pytest.mark.parametrize(
    ("bits", "v2", "act_order"), [(4, False, True), (3, True, False), (8, False, False)]
)
def test_gptq(call, bits, v2, act_order):
    g_idx = (torch.randperm(K) if act_order else torch.arange(K)) // 64
    tensors, weight = packers.gptq(32, K, g_idx, bits, v2)
    x, (*args, g_idx) = torch.randn(5, K).half(), tensors.values()
    assert_product(call(vllm.gptq_gemm, x, *args, g_idx, False, v2, bits), x, weight)
    order = g_idx.argsort().int() if act_order else torch.empty(0, dtype=torch.int32)
    vllm.gptq_shuffle(args[0], order, bits)
    assert_product(call(vllm.gptq_gemm, x, *args, order, True, v2, bits), x, weight)


@pytest.mark.parametrize("name", packers.GGUF_TYPES)
def test_ggml_dequantize(call, name):
    data, weight = packers.ggml(name, 7, 256)
    number = gguf.GGMLQuantizationType[name].value
    assert torch.equal(call(vllm.ggml_dequantize, data, number, 7, 256, None), weight.half())


def test_ggml_products(call):
    data, weight = packers.ggml("Q6_K", N, K)
    for function, m in (vllm.ggml_mul_mat_vec_a8, 1), (vllm.ggml_mul_mat_a8, 40):
        x = torch.randn(m, K).half()
        assert_product(call(function, data, x, 14, N), x, weight, limit=reference.INT8_ACTIVATIONS)
    with pytest.raises(km.UnsupportedError, match=r"type: expected one of .*got 16"):
        vllm.ggml_mul_mat_a8(data, x, 16, N)


@pytest.mark.parametrize(
    ("with_zeros", "act_order"), [(True, False), (False, False), (False, True)]
)
def test_cpu_gemm_wna16(with_zeros, act_order):
    q, sb = torch.randint(16, (K, 32)), scales(4, 32).half()
    zeros = torch.randint(16, (4, 32)) if with_zeros else torch.full((4, 32), 8)
    g_idx = (torch.randperm(K) if act_order else torch.arange(K)).int() // 64
    blocks = packers.words(q.view(K, 2, 16).transpose(0, 1).flatten(1), 4)
    given = packers.words(zeros, 4) if with_zeros else None, g_idx if act_order else None
    for m in (3, 9):
        x, out, bias = (torch.randn(shape).half() for shape in ((m, K), (m, 32), 32))
        vllm.cpu_gemm_wna16(x, blocks, out, sb, *given, bias, 8, "vec")
        assert_product(out, x, ((q - zeros[g_idx]) * sb[g_idx].float()).T, bias)


def test_onednn():
    b, sb, bias = codes(torch.int8, N, K), scales(N), torch.randn(N).half()
    a, c = codes(torch.int8, 9, K), torch.empty(9, N, dtype=F16)
    for count, use_azp in (9, True), (1, True), (9, False):
        handler = vllm.create_onednn_scaled_mm_handler(b.T, sb, F16, count > 1, use_azp, 8)
        sa, azp = scales(count, 1), torch.randint(-99, 99, (count, 1)).int() * use_azp
        args = c, a, sa, azp if use_azp else None, sb * b.sum(1), bias, torch.tensor([handler])
        vllm.onednn_scaled_mm(*args)
        assert_product(c, (a - azp) * sa, b * sb[:, None], bias)
        vllm.release_dnnl_matmul_handler(handler)
    with pytest.raises(km.ArgumentError, match="handler: expected a live one"):
        vllm.onednn_scaled_mm(*args)

    x, dense = torch.randn(9, K).half(), torch.randn(K, N).half()
    handler = vllm.create_onednn_mm_handler(dense, 8)
    vllm.onednn_mm(c.view(3, 3, N), x, bias, torch.tensor([handler]))
    assert_product(c, x, dense.T, bias)
    for engine in vllm, sglang:
        weight = engine.convert_weight_packed(dense.T)
        assert_product(engine.weight_packed_linear(x, weight, bias, True), x, dense.T, bias)


def test_sglang_quantized_products():
    x, bias, rounded = torch.randn(9, K).bfloat16(), torch.randn(N), reference.INT8_ACTIVATIONS
    b, sb = codes(torch.int8, N, K), scales(N)
    weight, values = sglang.convert_weight_packed(b), b * sb[:, None]
    a, sa = torch.randint(256, (9, K), dtype=torch.uint8), scales(9)
    c = sglang.int8_scaled_mm_cpu(a, weight, sa, sb, bias, BF16, True)
    assert_product(c, (a - 128.0) * sa[:, None], values, bias)
    c = sglang.int8_scaled_mm_with_quant(x, weight, sb, bias, BF16, True)
    assert_product(c, x, values, bias, rounded)

    b, sb = codes(E4M3, N, K), scales(2, 2)
    c = sglang.fp8_scaled_mm_cpu(x, b, sb, [32, 128], bias, BF16, False)
    assert_product(c, x, b.float() * torch.kron(sb, torch.ones(32, 128))[:N], bias)

    tensors, values = packers.awq(N, K, 128, BF16)
    c = sglang.int4_scaled_mm_cpu(x, *sglang.convert_weight_packed_scale_zp(**tensors), None)
    assert_product(c, x, values, limit=rounded)


def test_fused_linear_sigmoid_mul(call):
    x, weight, values = (torch.randn(shape).bfloat16() for shape in ((5, 100), (1, 100), (5, 300)))
    bias = torch.randn(1)
    result = call(sglang.fused_linear_sigmoid_mul, x, weight / 8, bias, True, values)
    expected = (x.double() @ weight.double().T / 8 + bias).sigmoid() * values
    assert reference.error(result, expected) < reference.TOLERANCE[BF16]


def test_the_probes():
    vllm.register()
    assert torch.ops._C.cutlass_scaled_mm_supports_fp8(90)
    assert not torch.ops._C.is_onednn_acl_supported()
    assert not torch.ops._C.cutlass_sparse_scaled_mm_supported(75)
