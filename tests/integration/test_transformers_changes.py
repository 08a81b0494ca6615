"""An accelerated model follows what eager torch follows, and leaves other models alone."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers
from tiny_models import pair, same
from torch import nn

import kernmill as km
from kernmill.integrations.transformers import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")
IDS = torch.arange(2, 20).view(2, 9)


def first(model):
    return model.model.layers[0]


def assign(path, value):
    """Of an attribute under the first layer."""
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(first(model).get_submodule(owner), name, value)


def halved(model):
    return {name: value / 2 for name, value in model.state_dict().items()}


def new_data(model):
    weight = first(model).mlp.up_proj.weight
    weight.data = weight.flip(0)


def tie(model):
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.model.embed_tokens.weight


def attention_of_a_stock_config(model):
    first(model).self_attn = first(tiny.model("mistral")).self_attn


def shallow_copy_of_a_norm(model):
    model.model.norm = copy.copy(original := model.model.norm)
    model.model.norm.variance_epsilon, model.original = 3.0, original


def parametrize(model):
    nn.utils.parametrize.register_parametrization(first(model).mlp.up_proj, "weight", nn.Tanh())


def noisy_router(model):
    first(model).mlp.train().jitter_noise = 0.5


CHANGES = {
    "eps": ("mistral", assign("input_layernorm.variance_epsilon", 3.0)),
    "scaling": ("mistral", assign("self_attn.scaling", 2.0)),
    "activation": ("mistral", assign("mlp.act_fn", nn.ReLU())),
    "bias": ("mistral", assign("mlp.up_proj.bias", nn.Parameter(torch.ones(96), False))),
    "window": ("mistral", lambda model: setattr(model.config, "sliding_window", 2)),
    "is_causal": ("qwen2", lambda model: setattr(model.config, "is_causal", False)),
    "data": ("mistral", new_data),
    "load": ("mistral", lambda model: model.load_state_dict(halved(model))),
    "assign": ("mistral", lambda model: model.load_state_dict(halved(model), assign=True)),
    "tie": ("mistral", tie),
    "resize": ("mistral", lambda model: model.resize_token_embeddings(64)),
    "parametrize": ("mistral", parametrize),
    "stock attention": ("mistral", attention_of_a_stock_config),
    "shallow copy": ("mistral", shallow_copy_of_a_norm),
    "softcap": ("gemma2", assign("self_attn.attn_logit_softcapping", 0.1)),
    "multiplier": ("granite", assign("residual_multiplier", 2.0)),
    "top_k": ("mixtral", assign("mlp.gate.top_k", 1)),
    "jitter": ("mixtral", noisy_router),
    "experts": ("mixtral", assign("mlp.experts.act_fn", nn.ReLU())),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_after_a_call_takes_effect(name):
    architecture, change = CHANGES[name]
    stock, fast, _ = pair(architecture)
    before, after = fast(IDS).logits, []
    for model in (fast, stock):
        torch.manual_seed(1)
        change(model)
        after.append(model(IDS).logits)
    same(*after)
    assert not torch.equal(after[0], before)


@torch.no_grad()
def test_what_a_model_does_not_read_has_no_effect():
    stock, fast, _ = pair("mixtral")
    assign("residual_multiplier", 2.0)(fast), assign("mlp.gate.norm_topk_prob", False)(fast)
    assign("self_attn.q_norm", nn.RMSNorm(16, 1e-6))(fast)
    same(fast(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("piece", ["DecoderLayer", "MLP", "RMSNorm", "rotate_half"])
@torch.no_grad()
def test_a_patch_of_transformers_code_takes_effect(piece, monkeypatch):
    stock, fast, _ = pair("qwen2")
    fast(IDS)
    code = sys.modules[type(stock).__module__]
    owner, name = (code, piece) if piece.islower() else (getattr(code, f"Qwen2{piece}"), "forward")
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: -function(*args, **kwargs))
    same(fast(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
@torch.no_grad()
def test_autocast_and_a_new_dtype_take_effect(name):
    stock, fast, _ = pair(name)
    fast(IDS)

    def check():
        actual, expected = fast(IDS).logits, stock(IDS).logits
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert actual.dtype == expected.dtype == torch.bfloat16 and errors.median() < 0.03

    with torch.autocast("cpu"):
        check()
    stock.bfloat16(), fast.bfloat16()
    check()


@torch.no_grad()
def test_a_compiled_model_follows_a_new_weight():
    stock, fast, _ = pair("qwen2")
    fast(IDS)
    compiled = torch.compile(fast, backend="eager")
    for model in (stock, fast):
        model.load_state_dict(halved(model), assign=True)
    same(compiled(IDS).logits, stock(IDS).logits)


class Forgetful(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / 2, *args, **kwargs)


def new_cache_data(cache):
    cache.layers[0].keys.data = -cache.layers[0].keys


CACHE_CHANGES = {
    "crop": lambda cache: cache.crop(-4),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    "reset": lambda cache: cache.reset(),
    "data": new_cache_data,
    "subclass": lambda cache: setattr(cache, "__class__", Forgetful),
}


@pytest.mark.parametrize("name", CACHE_CHANGES)
@torch.no_grad()
def test_a_change_of_the_cache_takes_effect(name):
    def continued(model):
        cache = model(IDS).past_key_values
        CACHE_CHANGES[name](cache)
        return [model(ids, past_key_values=cache).logits for ids in (IDS, IDS[:, :1])]

    stock, fast, _ = pair("qwen2")
    same(continued(fast), continued(stock))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[50:].neg_(),
        lambda weight: weight.data[50:].neg_(),
        lambda weight: weight.detach().split(50)[1].data.neg_(),
        lambda weight: setattr(weight, "data", weight.flip(0)),
    ],
)
@pytest.mark.parametrize("clone", [None, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_quantized_head_follows_the_embedding_that_it_is_tied_to(mode, write, clone):
    with mode():
        early = tiny.model("qwen2", tie_word_embeddings=True)
        late = copy.deepcopy(early)
        accelerate(late, "int4")
        late = clone(late) if clone else late
        for _ in range(3):
            late(IDS)
            for model in (early, late):
                write(model.model.embed_tokens.weight)
        accelerate(early, "int4")
        same(late(IDS).logits, early(IDS).logits)


@torch.no_grad()
def test_a_compiled_model_follows_its_tied_embedding():
    model = tiny.model("qwen2", tie_word_embeddings=True)
    accelerate(model, "int4")
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        same(compiled(IDS).logits, model(IDS).logits)
        model.model.embed_tokens.weight.data[50:].neg_()


def test_a_tied_embedding_is_not_written_behind_its_heads_back():
    model = tiny.model("qwen2", tie_word_embeddings=True)
    values = model.model.embed_tokens.weight.detach().clone()
    accelerate(model, "int4")
    weight = model.model.embed_tokens.weight
    for array in (weight.detach().numpy(), weight.numpy(force=True), np.asarray(weight.data[3:])):
        with pytest.raises(ValueError, match="read-only"):
            array[5] = 0
    with pytest.raises(km.UnsupportedError, match="export a clone"):
        np.from_dlpack(weight.detach())

    state = model.model.embed_tokens.state_dict()
    for copied in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert type(copied["weight"]) is torch.Tensor
        assert torch.equal(copied["weight"], values)
    assert weight.detach().clone().numpy().flags.writeable


@torch.no_grad()
def test_a_quantized_model_refuses_new_weights_before_it_changes():
    stock, fast, _ = pair("qwen2", "int4")
    before = fast(IDS).logits
    for part in ("", "model.layers.1.mlp"):
        with pytest.raises(km.UnsupportedError, match="load the weights before"):
            fast.get_submodule(part).load_state_dict(halved(stock.get_submodule(part)), False)
    with pytest.raises(km.UnsupportedError, match="resize the embeddings before"):
        fast.resize_token_embeddings(64)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(IDS).logits, before)


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@torch.no_grad()
def test_finished_calls_keep_no_tensor_alive():
    fast = pair("qwen2")[1]
    for cache in (transformers.StaticCache(fast.config, 16), None, None):  # Apart, and fused.
        fast(IDS, past_key_values=cache)
    out = fast(ids := IDS.clone())
    layer, keys = first(fast), out.past_key_values.layers[0].keys
    watched = [ids, out.logits, keys._base, layer.self_attn.q_proj.weight, layer.mlp.up_proj.weight]
    watched = [weakref.ref(each) for each in (*watched, fast.lm_head.weight)]
    layer.self_attn.q_proj.weight, layer.mlp = nn.Parameter(torch.ones(64, 64)), nn.Identity()
    del out, ids, keys
    assert [each() is None for each in watched] == [True] * 5 + [False]
    del fast
    assert watched[-1]() is None


def trains(model):
    model(IDS, labels=IDS).loss.backward()
    return all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_models_of_the_same_config_do_not_change(name):
    config = tiny.config(name)
    earlier, fast = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    settings = dict(vars(config))
    accelerate(fast)
    assert vars(config) == settings and earlier.training and trains(earlier)
    later = transformers.AutoModelForCausalLM.from_config(fast.config)
    later.load_state_dict(earlier.state_dict())
    same(later(IDS).logits, earlier(IDS).logits)
    assert trains(later)
    config.num_hidden_layers = 1  # Which all three still follow.
    assert fast.config.num_hidden_layers == later.config.num_hidden_layers == 1


def test_shared_modules_and_parameters_do_not_change():
    other, fast = tiny.model("qwen2").train(), tiny.model("qwen2")
    fast.model.layers[1].mlp, fast.lm_head.weight = first(other).mlp, other.lm_head.weight
    expected, wrapper = other(IDS).logits, nn.ModuleList([fast, fast.model])
    report = accelerate(wrapper[0], "int4")
    assert "another model" in report.left["model.layers.1.mlp.up_proj"]
    assert "int4" in report.replaced["model.layers.0.mlp.up_proj"]
    assert torch.equal(other(IDS).logits, expected) and trains(other)
    assert all(module.training for module in other.modules())


@torch.no_grad()
def test_a_model_goes_on_working_around_an_accelerated_backbone():
    stock, inputs = tiny.model("qwen2"), tiny.prompts(9, 4)
    accelerate((fast := copy.deepcopy(stock)).model)
    same(*(tiny.generate(m, inputs, 2, cache_implementation="static") for m in (fast, stock)))
    assert type(fast.config)(vocab_size=7) == type(stock.config)(vocab_size=7)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_may_read_the_mask_or_write_to_it(mode):
    (stock, fast, _), rows = pair("mistral"), []
    for model in (stock, fast):
        first(model).register_forward_pre_hook(
            lambda _, args, kwargs: rows.append(kwargs["attention_mask"][:, 0]), with_kwargs=True
        )
    with mode():
        same(fast(IDS).logits, stock(IDS).logits)
        same(*rows)
        for model in (stock, fast):
            first(model).register_forward_pre_hook(lambda *_: rows.append(rows[-1].zero_()))
        same(fast(IDS).logits, stock(IDS).logits)


def test_a_saved_model_opens_without_kernmill(tmp_path):
    stock, fast, _ = pair("mixtral")
    for name, model in (("stock", stock), ("fast", fast)):
        model.save_pretrained(tmp_path / name)
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "fast" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


class LowRank(nn.Module):
    """As PEFT wraps a linear."""

    def __init__(self, base):
        super().__init__()
        self.base, self.update = base, nn.Parameter(torch.zeros(base.in_features, 1))

    def forward(self, x):
        return self.base(x) + x @ self.update


def trainable_input(model):
    return {"inputs_embeds": torch.randn(2, 9, 64, requires_grad=True)}


def trainable_addition(model):
    first(model).self_attn.v_proj = LowRank(first(model).self_attn.v_proj)
    return {"input_ids": IDS}


def trainable_norm(model):
    first(model).input_layernorm.requires_grad_()
    return {"input_ids": IDS}


def trainable_prefix(model):
    cache, prefix = transformers.DynamicCache(), torch.randn(2, 2, 3, 16, requires_grad=True)
    for index in range(2):
        cache.update(prefix, prefix, index)
    return {"input_ids": IDS, "past_key_values": cache}


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    "prepare", [trainable_input, trainable_addition, trainable_norm, trainable_prefix]
)
def test_a_backward_pass_raises(prepare, quantize):
    fast = pair("qwen2", quantize)[1]
    out = fast.model(**prepare(fast))
    for result in (out.last_hidden_state, out.past_key_values.layers[1].keys):
        with pytest.raises(km.UnsupportedError, match="no gradient"):
            result.sum().backward()
