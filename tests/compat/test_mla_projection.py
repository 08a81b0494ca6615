"""SGLang's absorbed MLA projections, against transformers' DeepSeek V3 attention."""

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.cases import BF16, E4M3
from kernmill.compat import sglang

HIDDEN, HEADS, RANK, LATENT, PLAIN, ROTARY = 256, 4, 128, 512, 128, 64
POSITIONS = torch.tensor([3, 4, 9, 10, 11, 30, 31, 32, 77])


def quantized(linear, kind):
    """The weight and its scales. The module keeps what they stand for."""
    weight = linear.weight.data
    if kind == "bf16":
        return weight.to(BF16), None
    if kind == "int8":
        steps = scales = weight.abs().amax(1) / 127
        codes = (weight / scales[:, None]).round().to(torch.int8)
    else:
        scales = (torch.rand(-(-len(weight) // 128), weight.shape[1] // 128) + 1) / 2000
        steps = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
        codes = (weight / steps).to(E4M3)
    weight.copy_(codes.float() * steps.view(len(weight), -1))
    return codes, scales


class Layer:
    def __init__(self, kind, fused):
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
        config = DeepseekV3Config(hidden_size=HIDDEN, q_lora_rank=RANK, **heads)
        config._attn_implementation = "eager"
        self.module = module = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False)
        for parameter in module.parameters():
            parameter.copy_((parameter * (1 + torch.rand_like(parameter))).to(BF16))
        self.rotary = deepseek.DeepseekV3RotaryEmbedding(config)
        cos, sin = self.rotary(torch.ones(1), torch.arange(80)[None])
        self.angles = torch.cat([cos[0, :, : ROTARY // 2], sin[0, :, : ROTARY // 2]], 1).to(BF16)
        linears = module.q_a_proj, module.q_b_proj, module.kv_a_proj_with_mqa
        weights, scales = zip(*(quantized(linear, kind) for linear in linears), strict=True)
        self.function, sizes = sglang.qkv_proj_with_rope, ()
        if fused:
            self.function, sizes = sglang.qkv_proj_with_rope_fused_weight, (RANK, LATENT, ROTARY)
            weights, scales = ((torch.cat(x[::2]), x[1]) for x in (weights, scales))
        w_kc, self.w_vc = module.kv_b_proj.weight.view(HEADS, -1, LATENT).split(PLAIN, 1)
        norms = module.q_a_layernorm.weight.to(BF16), module.kv_a_layernorm.weight.to(BF16)
        self.before = *weights, w_kc.mT.to(BF16).contiguous(), *norms
        self.after = (
            self.angles,
            1e-6,
            kind == "int8",
            kind == "fp8",
            *scales,
            False,
            [128, 128],
            *sizes,
        )

    def arguments(self, x):
        return x, *self.before, POSITIONS[: len(x)], *self.after


@pytest.mark.parametrize(("kind", "fused"), [("bf16", False), ("int8", True), ("fp8", True)])
def test_absorbed_attention_equals_the_module(call, kind, fused):
    layer, rows = Layer(kind, fused), torch.randn(len(POSITIONS), 2 * HIDDEN).to(BF16)
    for tokens in (9, 1, 0):
        x, module = rows[:tokens, :HIDDEN], layer.module
        q, k, v = call(layer.function, *layer.arguments(x))
        assert q.shape == (tokens, HEADS, LATENT + ROTARY) and torch.equal(v, k[..., :LATENT])
        if tokens:
            mask = torch.full((tokens, tokens), -torch.inf).triu(1)
            logits = torch.einsum("qhd,kd->hqk", q.float(), k[:, 0].float()) * module.scaling
            shares = (logits + mask).softmax(2)
            out = torch.einsum("hqk,kl,hvl->qhv", shares, v[:, 0].float(), layer.w_vc)
            angles = layer.rotary(x.float(), POSITIONS[None, :tokens])
            expected, expected_shares = module(x[None].float(), angles, mask)
            limit = reference.INT8_ACTIVATIONS if kind == "int8" else reference.TOLERANCE[BF16]
            assert reference.error(module.o_proj(out.flatten(1)), expected[0]) < limit
            assert reference.error(shares, expected_shares[0]) < limit


@pytest.mark.parametrize(("kind", "fused"), [("bf16", False), ("int8", True)])
def test_v_is_a_view_of_k(kind, fused):
    layer = Layer(kind, fused)
    args = layer.arguments(torch.randn(9, HIDDEN).to(BF16))
    sglang.register()
    op = getattr(torch.ops.sgl_kernel, layer.function.__name__)
    for function in (layer.function, op, torch.compile(op, backend="aot_eager", fullgraph=True)):
        _, k, v = function(*args)
        assert v.data_ptr() == k.data_ptr() and torch.equal(v, k[..., :LATENT])


def test_mismatched_weights_are_refused():
    layer = Layer("bf16", False)
    x, q_a, q_b, *rest = layer.arguments(torch.randn(2, HIDDEN).to(BF16))
    with pytest.raises(km.ArgumentError, match=r"expected \[704, 768\] rows"):
        layer.function(x, q_a, q_b[1:], *rest)
    with pytest.raises(km.ArgumentError, match="expected scales with this method"):
        layer.function(x, q_a, q_b, *rest[:7], True, *rest[8:])
