"""The engines' experts and grouped products, against transformers and float64 products."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tensors import ints
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

import kernmill as km
from kernmill._conformance import packers, reference
from kernmill._conformance.cases import BF16, E4M3, randn
from kernmill.compat import sglang, vllm

E, H, INNER = 3, 128, 64
SHAPES = (2 * INNER, H), (H, INNER)
FLOAT, ROUNDED = reference.TOLERANCE[BF16], 2 * reference.INT8_ACTIVATIONS
pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


def routing(tokens=7):
    weights, ids = torch.rand(tokens, E).topk(2)
    ids[:2] = torch.tensor([[0, -1], [-1, -1]])[:tokens]
    return randn(BF16, tokens, H + 8)[:, :H], weights, ids.int()


def mixtral(x, w1, w2, weights, ids):
    config = MixtralConfig(hidden_size=H, intermediate_size=INNER, num_local_experts=len(w1))
    config._experts_implementation = "eager"
    layer = MixtralExperts(config).requires_grad_(False)
    layer.load_state_dict({"gate_up_proj": w1, "down_proj": w2})
    return layer(x.float(), ids.long().clamp(0), weights * (ids >= 0))


def stored(method, n, k):
    """A stack as one of SGLang's methods has it, and its values."""
    weight, scale, zero = randn(BF16, E, n, k, scale=k**-0.5), None, None
    values = weight
    if method == 1:
        weight, scale = torch.randint(-128, 128, (E, n, k)).char(), torch.rand(E, n) / 500
        values = weight * scale[..., None]
    elif method == 2:
        weight, scale = randn(E4M3, E, n, k), torch.rand(E, n // 64, 1) / 8
        values = weight.float() * scale.repeat_interleave(64, 1)
    elif method == 3:
        experts, values = zip(*(packers.awq(n, k, 32) for _ in range(E)), strict=True)
        stacks = (torch.stack([each[name] for each in experts]) for name in experts[0])
        (weight, zero, scale), values = (
            sglang.convert_weight_packed_scale_zp(*stacks),
            torch.stack(values),
        )
    if method < 3:
        weight = sglang.convert_weight_packed(weight)
    return SimpleNamespace(weight=weight, scale=scale, zero=zero, values=values)


@pytest.mark.parametrize("method", range(4))
def test_fused_experts_cpu(call, method):
    a, b = (stored(method, *shape) for shape in SHAPES)
    block = [64, 128] if method == 2 else None
    for tokens, inplace in (7, False), (60, True), (0, False):
        x, *chosen = routing(tokens)
        expected, twin = mixtral(x, a.values, b.values, *chosen), x.clone()
        shared = a.weight, b.weight, *chosen, inplace
        rest = a.scale, b.scale, a.zero, b.zero, block, True
        y = call(sglang.fused_experts_cpu, x, *shared, method, *rest)
        assert reference.error(y, expected) < (ROUNDED if method % 2 else 2 * FLOAT)
        assert torch.equal(x, y if inplace else twin) and not y[1:2].any()
        if method < 3:
            rest = method == 1, method == 2, a.scale, b.scale, block, None, None, True
            assert torch.equal(call(vllm.fused_experts_cpu, twin, *shared, *rest), y)


@pytest.mark.parametrize("method", range(3))
def test_shared_expert_cpu(call, method):
    a, b = (stored(method, *shape) for shape in SHAPES)
    x, routed = randn(BF16, 5, H), randn(BF16, 5, H, scale=0.1)
    first = torch.zeros(5, 1, dtype=torch.int32)
    expected = mixtral(x, a.values, b.values, first + 1.0, first) + 2.5 * routed
    scales = (None, None) if method == 0 else (a.scale[0], b.scale[0])
    rest = method == 1, method == 2, *scales, [64, 128] if method == 2 else None, True
    y = call(sglang.shared_expert_cpu, x, a.weight[0], b.weight[0], routed, 2.5, method > 0, *rest)
    assert reference.error(y, expected) < (ROUNDED if method == 1 else FLOAT)
    assert torch.equal(x, y) == (method > 0)


def test_cpu_fused_moe_is_gpt_oss(call):
    config = GptOssConfig(hidden_size=H, intermediate_size=INNER, num_local_experts=E)
    config._experts_implementation = "eager"
    layer = GptOssExperts(config).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.copy_(randn(BF16, *parameter.shape, scale=0.5))  # Some gates pass the limit.
    w13, w2 = (torch.empty(E, *shape, dtype=BF16) for shape in SHAPES)
    vllm.prepack_moe_weight(layer.gate_up_proj.mT.bfloat16(), w13, "vec")
    vllm.prepack_moe_weight(layer.down_proj.mT.bfloat16(), w2, "vec")
    (x, weights, ids), biases = routing(), (layer.gate_up_proj_bias.data, layer.down_proj_bias.data)
    out = torch.zeros_like(x)
    call(vllm.cpu_fused_moe, out, x, w13, w2, *biases, weights, ids, "swigluoai", "vec")
    expected = layer(x.float(), ids.long().clamp(0), weights * (ids >= 0))
    assert reference.error(out, expected) < FLOAT


def packed_by_torch(n, k):
    codes, scales = torch.randint(16, (E, n, k)), torch.rand(E, n, k // 32) / 25
    pack = partial(torch._dyn_quant_pack_4bit_weight, bias=None, block_size=32)
    pairs = zip((codes[..., ::2] | codes[..., 1::2] << 4).byte(), scales, strict=True)
    flat = torch.stack([pack(*pair, in_features=k, out_features=n) for pair in pairs])
    values = (codes - 8) * scales.repeat_interleave(32, -1)
    assert_close(torch._dyn_quant_matmul_4bit(torch.eye(k), flat[0], 32, k, n).T, values[0])
    return flat, values


@pytest.mark.parametrize("on_input", [False, True])
def test_dynamic_4bit_int_moe(call, on_input):
    (a, w1), (b, w2) = (packed_by_torch(*shape) for shape in SHAPES)
    x, weights, ids = routing()
    y = call(vllm.dynamic_4bit_int_moe, x, ids, weights, a, b, H, INNER, 2 * INNER, 32, on_input, 0)
    expected = mixtral(x, w1, w2, weights, ids)
    if on_input:
        choices = zip(weights.split(1, 1), ids.split(1, 1), strict=True)
        expected = sum(mixtral(x * w, w1, w2, torch.ones_like(w), i) for w, i in choices)
    assert reference.error(y, expected) < ROUNDED


@pytest.mark.parametrize("fp8", [False, True])
def test_bmm_cpu(call, fp8):
    weight, scale = randn(E4M3 if fp8 else BF16, E, 40, 64), torch.tensor(0.25) if fp8 else None
    for rows in 1, 17, 0:
        x, whole = randn(BF16, rows, E, 64).transpose(0, 1), torch.zeros(rows, E, 48, dtype=BF16)
        call(sglang.bmm_cpu, out := whole[..., :40].transpose(0, 1), x, weight, True, scale)
        assert reference.error(out, x.double() @ weight.double().mT * (scale or 1)) < FLOAT
        assert not whole[..., 40:].any()


def test_a_traced_bmm_of_dynamic_sizes_is_right():
    bmm = km.jit(lambda a, b: torch.bmm(a, b), dynamic={"a": {1: "m"}, "b": {2: "n"}})
    pairs = [(torch.randn(32, size, 64), torch.randn(32, 64, size)) for size in (17, 1)]
    results = [bmm(*pair) for pair in pairs]
    assert_close(results, [a @ b for a, b in pairs], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("counts", "each"), [([5, 0, 2], True), ([1, 70, 130], False)])
def test_cutlass_moe_mm(call, counts, each):
    owners, few = torch.arange(E).repeat_interleave(torch.tensor(counts)), sum(counts) <= 64
    a, b, out = randn(E4M3, len(owners), H), randn(E4M3, E, 48, H), randn(BF16, len(owners), 48)
    sa, sb = (torch.rand(len(a), 1), torch.rand(E, 48)) if each else (torch.rand(1), torch.rand(E))
    sizes = ints(*([48, m, H] if few else [m, 48, H] for m in counts))
    ranges, strides = (
        (ints(0, *counts[:-1]).cumsum(0), sizes),
        torch.tensor([[H], [H], [48]]).repeat(1, E),
    )
    call(vllm.cutlass_moe_mm, out, a, b.mT if each else b, sa, sb, *ranges, *strides, each, each)
    weights = (b.double() * sb.view(E, -1, 1))[owners]
    assert reference.error(out, torch.einsum("rk,rnk->rn", a.double() * sa, weights)) < FLOAT
    sizes[2, int(few)] += 1
    with pytest.raises(km.Error, match="sizes: expected ranges of rows"):
        call(vllm.cutlass_moe_mm, out, a, b, sa, sb, *ranges, *strides, each, each)


def test_cutlass_moe_mm_transposes_only_what_lies_transposed():
    a, b, out = randn(E4M3, 2, H), randn(E4M3, E, 48, H, 2)[..., 0], randn(BF16, 2, 48)
    ranges, ones = (torch.arange(E), ints([1, 48, H], [1, 48, H], [0, 48, H])), torch.ones(E)
    vllm.cutlass_moe_mm(out, a, b, ones[:1], ones, *ranges, *[ranges[0]] * 3, False, False)
    assert reference.error(out, torch.einsum("rk,rnk->rn", a.double(), b[:2].double())) < FLOAT


def test_shuffle_rows(call):
    for tokens, index in (3, ints(2, 0, 2, 1)), (1, ints(0)), (0, ints()):
        x, out = randn(BF16, tokens, H), torch.zeros(len(index), H, dtype=BF16)
        call(vllm.shuffle_rows, x, index, out)
        assert torch.equal(out, x[index])
    call(vllm.shuffle_rows, rows := randn(BF16, 3, H), ints(-1, 2), padded := randn(BF16, 2, H))
    assert not padded[0].any() and torch.equal(padded[1], rows[2])
    with pytest.raises(km.ArgumentError, match=r"output: expected torch.bfloat16 \[0, 128\]"):
        vllm.shuffle_rows(x, index, out.half())


def nvfp4(rows):
    """The bytes, the swizzled scales and the values."""
    codes, scales = torch.randint(16, (rows, H)), randn(E4M3, rows, H // 16)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8)
    padded = functional.pad(scales.view(torch.uint8), (0, 0, 0, -rows % 128))
    swizzled = padded.view(-1, 4, 32, H // 64, 4).permute(0, 3, 2, 1, 4).reshape(-1, H // 16)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    return pairs, swizzled, values * scales.float().repeat_interleave(16, 1)


def test_cutlass_fp4_group_mm(call):
    counts, alphas = [130, 0, 3], torch.rand(E) + 0.5
    (a, a_sf, xs), (b, b_sf, ws) = (zip(*map(nvfp4, n), strict=True) for n in (counts, [48] * E))
    out, sizes = torch.zeros(133, 48, dtype=BF16), ints(*([m, 48, H] for m in counts))
    scales = torch.cat(a_sf).view(E4M3), torch.stack(b_sf).view(E4M3), alphas
    ranges = sizes, ints(0, 130, 130), ints(0, 256, 256)
    call(vllm.cutlass_fp4_group_mm, out, torch.cat(a), torch.stack(b), *scales, *ranges)
    expected = [alpha * x @ w.T for alpha, x, w in zip(alphas, xs, ws, strict=True)]
    assert reference.error(out, torch.cat(expected)) < FLOAT


def test_ggml_moe(call):
    (data, values), x, (_, _, ids) = (
        packers.ggml("Q4_K", E, 48, 256),
        randn(BF16, 7, 256),
        routing(),
    )
    expected = torch.einsum("tk,tcnk->tcn", x.float(), values[ids]) * (ids >= 0)[..., None]
    y = call(vllm.ggml_moe_a8_vec, x, data, ids, 2, 12, 48, 7)
    assert reference.error(y, expected.flatten(0, 1)) < reference.INT8_ACTIVATIONS
    blocks = [torch.zeros(size, dtype=torch.int32) for size in (24, 6, 1)]
    call(vllm.moe_align_block_size, ids, E, vllm.ggml_moe_get_block_size(12), *blocks, None)
    assert torch.equal(call(vllm.ggml_moe_a8, x, data, *blocks, 12, 48, 2, 7), y)
    few = call(vllm.ggml_moe_a8_vec, x[:3], data, ids[:3], 2, 12, 48, 3)
    assert reference.error(few, expected[:3].flatten(0, 1)) < FLOAT


def test_what_is_not_implemented_is_refused():
    (x, *chosen), (a, b) = routing(), (stored(0, *shape) for shape in SHAPES)
    shared = x, a.weight, b.weight, *chosen, False
    with pytest.raises(km.UnsupportedError, match="a1_scale"):
        vllm.fused_experts_cpu(*shared, True, False, None, None, None, torch.ones(1), None, True)
    unread = torch.ones(1), torch.ones(1), None, None, [128, 128], True
    expected = sglang.fused_experts_cpu(*shared, 0, *[None] * 5, True)
    assert torch.equal(sglang.fused_experts_cpu(*shared, 0, *unread), expected)
    with pytest.raises(km.ArgumentError, match="expected scales"):
        sglang.fused_experts_cpu(*shared, 1, *[None] * 5, True)
    with pytest.raises(km.UnsupportedError, match="activation"):
        vllm.cpu_fused_moe(x, *shared[:3], None, None, *chosen, "gelu", "vec")
