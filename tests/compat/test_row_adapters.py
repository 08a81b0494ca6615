"""Activations, norms and rotary embedding by the engines' names, against torch and transformers."""

from functools import partial

import pytest
import torch
from tensors import SGLANG, VLLM, close, sliced
from torch.nn import functional
from transformers import activations
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama
from transformers.models.llama4.modeling_llama4 import Llama4TextL2Norm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import kernmill as km
from kernmill import ops
from kernmill._conformance.cases import BF16, F16, F32, randn
from kernmill.compat import sglang, vllm

GELU_TANH = partial(functional.gelu, approximate="tanh")
GATED = {
    "silu_and_mul": lambda a, b: functional.silu(a) * b,
    "mul_and_silu": lambda a, b: a * functional.silu(b),
    "gelu_and_mul": lambda a, b: functional.gelu(a) * b,
    "gelu_tanh_and_mul": lambda a, b: GELU_TANH(a) * b,
    "fatrelu_and_mul": lambda a, b: functional.threshold(a, 0.375, 0.0) * b,
}


def gate(name, out, x):
    getattr(vllm, name)(out, x, *[0.375] * (name == "fatrelu_and_mul"))


@pytest.mark.parametrize("name", GATED)
def test_vllm_gated_activations_on_the_cpu(name):
    for tokens in (0, 7):
        x, out = sliced(BF16, tokens, 2 * 200, scale=2), sliced(BF16, tokens, 200)
        gate(name, out, x)
        close(out, GATED[name](*x.chunk(2, -1)), VLLM[BF16])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("name", GATED)
def test_vllm_gated_activations_have_torch_s_bits_on_cuda(name, dtype, gpu):
    """For every number of 16 bits."""
    every = torch.arange(-(2**15), 2**15).short().view(F16 if dtype == F16 else BF16).to(dtype)
    numbers = torch.cat((every, randn(dtype, 2**16, scale=3))).view(-1, 512)
    halves = [numbers, torch.randn_like(numbers)]
    x, out = gpu(torch.cat(halves[::-1] if name == "mul_and_silu" else halves, 1)), gpu(halves[1])
    gate(name, out, x)
    gpu.compiled()
    torch.testing.assert_close(out, GATED[name](*x.chunk(2, -1)), atol=0, rtol=0, equal_nan=True)


def test_swigluoai(call):
    experts = GptOssExperts(GptOssConfig(num_local_experts=1, hidden_size=8, intermediate_size=8))
    x, out = randn(F16, 5, 2 * 200, scale=5), sliced(F16, 5, 200)
    call(vllm.swigluoai_and_mul, out, x)
    close(out, experts._apply_gate(x.float()).half(), VLLM[F16])


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("gelu_new", activations.NewGELUActivation()),
        ("gelu_fast", activations.FastGELUActivation()),
        ("gelu_quick", activations.QuickGELUActivation()),
    ],
)
def test_plain_activations(call, name, oracle):
    x, out = randn(BF16, 9, 512, scale=2), randn(BF16, 9, 512)
    call(getattr(vllm, name), out, x)
    close(out, oracle(x), VLLM[BF16])


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
def test_sglang_activations(name):
    x = sliced(F16, 5, 2 * 13, scale=2)
    expected = GATED[name](*x.float().chunk(2, -1)).half()
    close(getattr(sglang, f"{name}_cpu")(x), expected, SGLANG[F16])


@torch.no_grad()
def module(kind, weight, *inputs):
    norm = kind(len(weight), 1e-2)
    norm.weight.data = weight
    return norm(*inputs)


llama_norm = partial(module, modeling_llama.LlamaRMSNorm)


@pytest.mark.parametrize("hidden", [3584, 111, 1])
def test_vllm_fused_add_rms_norm(call, hidden):
    weight = randn(F16, hidden)
    for tokens, make in ((0, sliced), (5, sliced), (5, randn)):
        x, residual = make(F16, tokens, hidden), make(F16, tokens, hidden)
        total = x + residual
        call(vllm.fused_add_rms_norm, x, residual, weight, 1e-2)
        assert torch.equal(residual, total)
        close(x, llama_norm(weight, total), (1e-3, 3e-3))


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
def test_vllm_rms_norm_with_65536_rows_on_either_axis(call):
    weight = randn(BF16, 8)
    for leading in ((0, 3), (65536, 1), (1, 65536), (3, 5)):
        x, out = sliced(BF16, *leading, 8), randn(BF16, *leading, 8)
        call(vllm.rms_norm, out, x, weight, 1e-2)
        close(out, llama_norm(weight, x), VLLM[BF16])
        assert not call.on_gpu or (out != llama_norm(weight, x)).sum() <= out.numel() // 1000


def test_sglang_norms():
    x, gates, weight = sliced(BF16, 5, 72), sliced(BF16, 5, 72), randn(BF16, 72)
    gemma, tolerance = module(GemmaRMSNorm, weight, x), SGLANG[BF16]
    close(sglang.rmsnorm_cpu(x, weight, 1e-2), llama_norm(weight, x), tolerance)
    close(sglang.gemma_rmsnorm_cpu(x, weight, 1e-2), gemma, tolerance)
    close(sglang.gemma3_rmsnorm_cpu(x[None, None], weight, 1e-2), gemma[None, None], tolerance)
    close(sglang.l2norm_cpu(x, 1e-2), Llama4TextL2Norm(1e-2)(x), tolerance)
    gated = module(Qwen3NextRMSNormGated, weight, x, gates)
    close(sglang.fused_rmsnorm_gated_cpu(x, weight, gates, 1e-2), gated, (2e-2, 2e-2))
    expected = functional.layer_norm(x, (72,), weight, eps=1e-2)
    sglang.layernorm_cpu(x, weight, 1e-2)
    close(x, expected, tolerance)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("fused_add_rmsnorm_cpu", llama_norm),
        ("gemma_fused_add_rmsnorm_cpu", partial(module, GemmaRMSNorm)),
        ("fused_add_layernorm_cpu", lambda w, x: functional.layer_norm(x, w.shape, w, eps=1e-2)),
    ],
)
def test_sglang_fused_adds_normalize_the_unrounded_sum(name, oracle):
    x, residual, weight = sliced(F16, 5, 111), sliced(F16, 5, 111), randn(F16, 111)
    total = x.float() + residual
    getattr(sglang, name)(x, residual, weight, 1e-2)
    assert torch.equal(residual, total.half())
    close(x, oracle(weight.float(), total).half(), SGLANG[F16])
    assert (x != oracle(weight.float(), total).half()).float().mean() < 0.02


def angles(dtype, columns):
    found = torch.outer(torch.arange(40), 100 ** -(torch.arange(0, columns, 2) / columns))
    return torch.cat((found.cos(), found.sin()), 1).to(dtype)


def rotated(positions, heads, cache, neox):
    """`heads` is [tokens, heads, size], and is computed in its dtype."""
    cos, sin = cache[positions][None].to(heads.dtype).chunk(2, -1)
    part, rest = heads[None].tensor_split([cache.shape[1]], -1)
    if neox:
        both = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        part = modeling_llama.apply_rotary_pos_emb(part, part, *both, unsqueeze_dim=2)[0]
    else:
        part = modeling_gptj.apply_rotary_pos_emb(part, sin, cos)
    return torch.cat((part, rest), -1)[0].where(positions[:, None, None] >= 0, heads)


@pytest.mark.parametrize(("neox", "with_key"), [(True, True), (False, False)])
def test_vllm_rotary_embedding(call, neox, with_key):
    cache = angles(BF16, 32)
    for leading, room in (((0,), 0), ((7,), 7), ((2, 3), 3), ((2, 3), 4)):
        qkv = randn(BF16, *leading[:-1], room, 8 * 48)[..., : leading[-1], :]
        positions = torch.randint(1, 40, leading)
        positions.view(-1)[2:3] = -1
        expected = qkv.reshape(-1, 8, 48).clone()
        turned = expected[:, : 6 if with_key else 4]
        turned.copy_(
            rotated(positions.flatten(), turned.to(BF16 if call.on_gpu else F32), cache, neox)
        )
        q, k, _ = qkv.split([4 * 48, 2 * 48, 2 * 48], -1)
        key = k.unflatten(-1, (2, 48)) if with_key else None
        call(vllm.rotary_embedding, positions, q, key, 48, cache, neox)
        close(qkv.reshape(-1, 8, 48), expected, VLLM[BF16])


def test_rotary_embedding_follows_each_tensor_s_own_strides(call):
    buffer, k, cache = randn(F32, 2, 2, 8), randn(F32, 2, 2, 4), angles(F32, 4)
    positions, before = torch.tensor([1, 2]), buffer.clone()
    expected = [rotated(positions, heads, cache, True) for heads in (buffer[..., 4:], k)]
    call(vllm.rotary_embedding, positions, buffer[..., 4:], k, 4, cache, True)
    torch.testing.assert_close([buffer[..., 4:], k], expected)
    assert torch.equal(buffer[..., :4], before[..., :4])
    with pytest.raises(km.ArgumentError, match="positions: expected -1 or a row of cos_sin_cache"):
        call(vllm.rotary_embedding, positions + 39, buffer[..., 4:], k, 4, cache, True)
    with pytest.raises(km.ArgumentError, match=r"query: expected .* viewed as \[2, 5, 3\]"):
        call(vllm.rotary_embedding, positions, buffer, k, 3, cache, True)


@pytest.mark.parametrize("compiled", [False, True])
def test_sglang_rotary_embedding_is_in_place_but_for_three_axes(compiled):
    cache, positions = angles(BF16, 32), torch.randint(40, (6,))
    sglang.register()
    rotate = torch.ops.sgl_kernel.rotary_embedding_cpu
    if compiled:
        rotate = torch.compile(rotate, backend="aot_eager", fullgraph=True, dynamic=False)
    for shape in ((6, -1), (6, -1, 48), (2, 3, -1, 48)):
        q, k = randn(BF16, 6, 4, 48), randn(BF16, 6, 2, 48)
        before = q.clone(), k.clone()
        results = rotate(positions, q.view(shape), k.view(shape), 48, cache, True)
        for own, old, result in zip((q, k), before, results, strict=True):
            expected = rotated(positions, old.float(), cache, True).to(BF16)
            close(result, expected.view(shape), SGLANG[BF16])
            assert torch.equal(own, old if len(shape) == 3 else result.view(own.shape))


def test_fused_qk_norm_rope(call):
    qkv, cache, positions = randn(F16, 5, 7, 64), angles(F16, 64), torch.randint(40, (5,))
    weights, expected = randn(F16, 2, 64).unbind(), qkv.clone()
    for heads, weight in zip(expected.split([3, 2, 2], 1), weights, strict=False):
        heads.copy_(rotated(positions, llama_norm(weight.float(), heads.float()), cache, False))
    call(
        vllm.fused_qk_norm_rope,
        qkv.flatten(1),
        3,
        2,
        2,
        64,
        1e-2,
        *weights,
        cache,
        False,
        positions,
    )
    close(qkv, expected, (2e-3, 2e-3))


def test_the_overload_with_a_residual_passes_opcheck():
    x, residual, weight = randn(F16, 5, 111), randn(F16, 5, 111), randn(F16, 111)
    torch.library.opcheck(torch.ops.kernmill.rms_norm.residual, (x, weight), {"residual": residual})


X, W = torch.ones(2, 32), torch.ones(32)
ROTARY = torch.zeros(2, dtype=torch.int64), X[:, None], X[:, None], X


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ops.activation(X, "gelu_tan"), "did you mean 'gelu_tanh'"),
        (lambda: ops.gated_activation(X, gate="odd"), "unknown gate 'odd'"),
        (lambda: ops.rms_norm(X, unit_offset=True), "unit_offset: expected False without a weight"),
        (lambda: ops.rotary_embedding(*ROTARY, q_weight=W), r"k_weight: expected f32\[32\]"),
        (lambda: ops.hadamard_transform(X[:, :24]), "power of two"),
        (lambda: ops.quantize_rows(X, "fp4"), "unknown format 'fp4'"),
        (lambda: ops.quantize_rows(X, "fp8", group=0), "group: expected a positive integer"),
        (
            lambda: ops.quantize_rows(X, "fp8", zero_point=True),
            "zero_point: expected False for fp8",
        ),
        (lambda: ops.quantize_rows(X, "fp8", residual=X), "residual: expected None without norm"),
        (lambda: ops.quantize_rows(X, "fp8", scale=W[:1], group=8), "group: expected None with"),
        (lambda: ops.quantize_rows(X, "nvfp4"), "global_scale: expected a tensor"),
        (lambda: ops.quantize_rows(X[:, :24], "nvfp4"), "multiple of 16 columns"),
    ],
)
def test_options_that_cannot_be_met_are_refused(attempt, message):
    with pytest.raises(km.ArgumentError, match=message):
        attempt()
