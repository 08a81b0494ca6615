"""`accelerate`, against transformers' own eager code."""

import copy
import io
import pickle

import pytest
import tiny_models as tiny
import torch
import transformers
from tiny_models import dequantized, generate, pair, prompts, same
from torch.testing import assert_close

import kernmill as km
from kernmill.integrations.transformers import _attention, _parts, _quantized, _room, accelerate
from kernmill.integrations.transformers._build import build
from kernmill.targets import host

pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")
FUSED = "one call for the whole layer"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def count_unfused(monkeypatch):
    """How often attention runs apart from its layer from now on."""
    calls, paged = [], _attention._paged
    monkeypatch.setattr(_attention, "_paged", lambda *args: calls.append(1) or paged(*args))
    return calls


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_padded_batch_generates_as_before(name, monkeypatch):
    stock, fast, report = pair(name)
    inputs = prompts(9, 4, 1)
    expected = generate(stock, inputs)
    calls = count_unfused(monkeypatch)
    same(generate(fast, inputs), expected)
    assert (report.replaced.get("model.layers.1") == FUSED) == (not calls) == ("seek" not in name)
    unfused = {"model.layers.0", "model.layers.1", "model.layers.1.mlp.gate"} if calls else set()
    assert set(report.left) == {"model.embed_tokens", "model.rotary_emb", *unfused}


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"tokens": 140},  # Beyond the cache's first room.
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(name, options):
    stock, fast, _ = pair(name)
    inputs = prompts(9, 4)
    same(generate(fast, inputs, **options), generate(stock, inputs, **options))


def test_guessed_tokens_are_taken_back_from_the_cache():
    stock, fast, _ = pair("qwen2")
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3])}
    same(generate(fast, inputs, 12, prompt_lookup_num_tokens=3), generate(stock, inputs, 12))


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # Older releases have no other name.
def test_padding_may_lie_anywhere_and_copies_of_a_cache_stay_apart():
    stock, fast, _ = pair("qwen2")
    ids, mask = torch.randint(96, (2, 12)), torch.rand(2, 12) < 0.7
    mask[:, 0] = True

    def run(model, cache, start, stop, ids=ids):
        return model(ids[:, start:stop], mask[:, :stop], past_key_values=cache).logits

    def branches(model):
        cache = transformers.DynamicCache()
        logits = [run(model, cache, 0, 5)]
        deep, shallow = copy.deepcopy(cache), copy.copy(cache)
        shallow.layers = [copy.copy(layer) for layer in cache.layers]
        for start, stop in ((5, 9), (9, 10)):
            for number, each in enumerate((cache, deep, shallow)):
                logits.append(run(model, each, start, stop, (ids + number) % 96))
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    same(branches(fast), branches(stock))


def test_hidden_states_and_router_logits_are_still_recorded(monkeypatch):
    stock, fast, _ = pair("mixtral")
    ids = torch.randint(96, (2, 5))
    for name in ("hidden_states", "router_logits"):
        actual, expected = (m(ids, **{f"output_{name}": True})[name] for m in (fast, stock))
        assert len(actual) >= 2
        same(actual, expected)
    calls = count_unfused(monkeypatch)
    fast(ids)
    assert not calls


def test_later_hooks_weights_and_submodules_take_effect():
    stock, fast, _ = pair("qwen2")
    ids, weight, other = torch.randint(96, (2, 5)), torch.randn(64, 96) / 9, torch.nn.Linear(64, 64)
    changes = [
        lambda layer: None,
        lambda layer: layer.mlp.up_proj.weight.mul_(2),
        lambda layer: setattr(layer.mlp.down_proj, "weight", torch.nn.Parameter(weight)),
        lambda layer: setattr(layer.input_layernorm, "forward", torch.sin),
        lambda layer: delattr(layer.input_layernorm, "forward"),
        lambda layer: layer.mlp.gate_proj.register_forward_hook(lambda _, args, out: -out),
        lambda layer: setattr(layer.self_attn, "o_proj", torch.nn.Sequential(other)),
    ]
    for change in changes:
        change(stock.model.layers[0]), change(fast.model.layers[0])
        same(fast(ids).logits, stock(ids).logits)


def test_a_hook_on_all_modules_takes_effect():
    stock, fast, _ = pair("qwen2")
    ids = torch.randint(96, (2, 5))
    before = fast(ids).logits
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, out: -out if isinstance(module, torch.nn.Linear) else None
    ):
        same(fast(ids).logits, stock(ids).logits)
    assert torch.equal(fast(ids).logits, before)


def test_a_quantized_model_may_be_hooked_and_wrapped_throughout():
    fast, ids, called = pair("qwen2", "int4")[1], torch.randint(96, (2, 5)), []
    before = fast(ids).logits
    for module in fast.modules():
        module.register_forward_hook(lambda module, args, out: called.append(module))
    fast.lm_head.forward = lambda x, forward=fast.lm_head.forward: -forward(x)
    same(fast(ids).logits, -before)
    assert fast.model.layers[0].mlp.up_proj in called


@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_a_cache_holds_plain_tensors_of_one_batch():
    stock, fast, _ = pair("qwen2")
    ids, file = torch.randint(96, (2, 5)), io.BytesIO()

    def edited(model):
        cache = pickle.loads(pickle.dumps(model(ids).past_key_values))
        cache.layers[0].values.mul_(2)
        return model(ids, past_key_values=cache).logits

    same(edited(fast), edited(stock))
    cache = fast(ids).past_key_values
    keys = cache.layers[0].keys
    torch.save(keys, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), keys)
    with pytest.raises(km.ArgumentError, match="a batch of 1, got 2"):
        fast(ids[:1], past_key_values=cache)
    fast(ids, past_key_values=cache)
    assert cache.layers[0].keys.data_ptr() == keys.data_ptr()  # It grew in place.


def test_the_model_can_be_copied_saved_and_compiled():
    stock, fast, _ = pair("qwen2")
    ids = torch.randint(96, (2, 5))
    expected = fast(ids).logits
    assert_close(fast.state_dict(), stock.state_dict(), rtol=0, atol=0)
    twins = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    same(torch.compile(fast, backend="eager")(ids).logits, expected)
    fast.lm_head.weight.zero_()
    assert all(torch.equal(twin(ids).logits, expected) for twin in twins)


@pytest.mark.parametrize(
    ("name", "group", "head"),
    [("int3", 32, "int8"), ("iq4_nl", None, "int8"), ("fp8", None, "fp8")],
)
def test_a_narrow_format_gets_groups_and_a_head_of_8_bits(name, group, head):
    rounding = _quantized.checked_rounding(name, None, None)
    assert (rounding.group, rounding.for_head().format) == (group, head)


def test_a_quantized_model_equals_the_stock_one_with_rounded_weights():
    stock, fast, report = pair("qwen2_moe", "int4")
    inputs = prompts(9, 4)
    same(generate(fast, inputs), generate(dequantized(stock, fast), inputs))
    assert report.replaced["model.layers.0.mlp.experts"] == "fused_experts, int4 in groups of 32"
    assert report.replaced["model.layers.0.mlp.shared_expert_gate"] == "linear"
    assert report.replaced["lm_head"] == "linear, int8"
    assert "    2 model.layers.*.self_attn.q_proj " in str(report)
    assert fast.to("meta").lm_head.weight.value.device == "meta"


def test_a_layer_that_the_compiler_refuses_runs_module_by_module(monkeypatch):
    def refuse(*_):
        raise km.UnsupportedError("an op that it lacks")

    (stock, fast, _), inputs = pair("starcoder2"), prompts(9, 4)
    monkeypatch.setattr(_parts.COMPILED[_parts.Layer], "_artifact", refuse)
    with pytest.warns(km.SlowPathWarning, match="one by one.* an op that it lacks") as seen:
        same(generate(fast, inputs), generate(stock, inputs))
    assert sum(each.category is km.SlowPathWarning for each in seen) == 1


def test_a_layer_that_reads_its_index_is_not_shared():
    def scaled(self, x):
        return x * self.layer_idx

    model = tiny.model("qwen2")
    scaled.__globals__["__name__"], name = "torch.nn.functional", __name__  # As if the library's.
    try:
        model.model.layers[1].mlp.act_fn = type("Scaled", (torch.nn.Module,), {"forward": scaled})()
        model.model.layers[1].mlp.act_fn.layer_idx = 1
        assert "Opaque" in accelerate(model).left["model.layers.1"]
    finally:
        scaled.__globals__["__name__"] = name


def test_an_encoder_attends_both_ways():
    stock = transformers.BertModel(tiny.config("bert", num_hidden_layers=1)).eval()
    fast, inputs = copy.deepcopy(stock), prompts(9, 4)
    assert "paged_attention" in accelerate(fast).replaced.values()
    same(fast(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deepseek_v32", "passes indices"),
        ("glm_moe_dsa", "passes indices"),
        ("deepseek_v4", "mask of its own"),
        ("qwen3_next", None),  # Which does not say that it takes attention from outside.
    ],
)
def test_attention_is_judged_by_what_its_code_passes(name, reason):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=4)
        model = transformers.AutoModelForCausalLM.from_config(config)
    report, attention = accelerate(model), "model.layers.3.self_attn"
    assert reason in report.left[attention] if reason else attention in report.replaced
    assert (model.config._attn_implementation == "kernmill") == (not reason)


def test_only_the_step_with_an_image_runs_module_by_module(monkeypatch):
    vision = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    vision |= {"num_hidden_layers": 0, "image_size": 16, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3_text"),
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=1,
    )
    stock = tiny.randomized(transformers.Gemma3ForConditionalGeneration(config))
    stock.set_attn_implementation("eager")
    fast, inputs = copy.deepcopy(stock), prompts(9, 7)
    inputs["input_ids"][:, 3:7] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    inputs["pixel_values"] = torch.randn(2, 3, 16, 16)
    accelerate(fast)
    fused, extend = [], _room.extend
    monkeypatch.setattr(_room, "extend", lambda *args: fused.append(1) or extend(*args))
    same(generate(fast, inputs), generate(stock, inputs))
    assert len(fused) == 2 * 5


def test_a_weight_that_the_models_own_code_reads_is_not_quantized():
    with torch.device("meta"):
        model = transformers.MambaForCausalLM(transformers.MambaConfig(num_hidden_layers=1))
    replaced = accelerate(model, "int8").replaced
    assert "not quantized" in replaced["backbone.layers.0.mixer.dt_proj"]
    assert isinstance(model.backbone.layers[0].mixer.dt_proj.weight, torch.Tensor)


def test_a_compressed_model_that_has_not_run_yet(tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    model, scheme = (
        tiny.model("qwen2"),
        quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]),
    )
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.fill_(0.05 * name.endswith("_scale"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model), model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    stock, fast = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    assert "another library" in accelerate(fast).left["model.layers.0.mlp.up_proj"]
    same(generate(fast, inputs := prompts(9, 4)), generate(stock, inputs))
    assert fast.lm_head._kernmill(fast.lm_head)  # Decompressing has moved its weight to a cache.


def test_modules_that_only_look_familiar_are_left_with_the_reason():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class OuterEpsNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)

    stock = tiny.model("qwen2", hidden_act="relu")
    stock.lm_head, stock.model.norm = Doubled(64, 96), OuterEpsNorm(64, eps=1e-6)
    fast, ids = copy.deepcopy(stock), torch.randint(96, (2, 5))
    left = accelerate(fast).left
    assert "Doubled is not plain" in left["lm_head"] and "neither" in left["model.norm"]
    same(fast(ids).logits, stock(ids).logits)


def test_output_attentions_is_an_error():
    with pytest.raises(km.UnsupportedError, match="output_attentions"):
        pair("qwen2")[1](torch.ones(1, 4, dtype=torch.long), output_attentions=True)


def test_dropout_is_an_error():
    model = tiny.model("qwen2", attention_dropout=0.1)
    accelerate(model)
    with pytest.raises(km.UnsupportedError, match="dropout"):
        model.train()(torch.ones(1, 4, dtype=torch.long))


def test_bad_arguments_leave_the_model_as_it_was():
    model = tiny.model("qwen2")
    for args, options in [(["int7"], {}), ([], {"group": 32}), (["nf4"], {"act_quant": "fp8"})]:
        with pytest.raises(km.Error, match=r"int7|group|act_quant"):
            accelerate(model, *args, **options)
    model.lm_head.weight[3, 5] = torch.nan
    with pytest.raises(km.ArgumentError, match=r"lm_head\.weight: expected finite"):
        accelerate(model, "int8")
    assert model.config._attn_implementation == "eager" and accelerate(model).replaced
    with pytest.raises(km.ArgumentError, match="not accelerated yet"):
        accelerate(model)
    with pytest.raises(km.ArgumentError, match="a model of transformers, got Linear"):
        accelerate(model.lm_head)


def test_a_config_that_transformers_cannot_build_is_an_error(tmp_path):
    tiny.config("qwen2", hidden_act="wave").save_pretrained(tmp_path)
    with pytest.raises(km.ArgumentError, match=r"cannot make a model .* 'wave'"):
        build(str(tmp_path), [host.resolve("host")], None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "quantize"),
    [("gemma2", None), ("granitemoe", "int4"), ("deepseek_v3", None)],
)
def test_on_cuda(gpu, name, quantize, tmp_path, monkeypatch):
    """From kernels built ahead, in f16, against the stock model in f32 on the same tokens."""
    tiny.config(name).save_pretrained(tmp_path)
    build(str(tmp_path), [host.resolve("cuda-sm90")], "f16", quantize=quantize)
    gpu.compiled()
    monkeypatch.setenv("KERNMILL_JIT", "0")
    stock = tiny.model(name, torch.float16)
    fast = copy.deepcopy(stock)
    accelerate(fast, quantize)
    fast.cuda()
    stock, inputs = dequantized(stock.float().cuda(), fast), prompts(40, 9, 1, device="cuda")
    for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
        tokens, logits = generate(fast, inputs, **options)
        km.check_errors()
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
        expected = stock(tokens, mask, (mask.cumsum(1) - 1).clamp(0)).logits[:, -7:-1]
        errors = (logits.transpose(0, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.quantile(0.8) < 1e-2  # A near tie may send a token to another expert.
