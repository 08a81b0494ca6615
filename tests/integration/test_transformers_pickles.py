"""Accelerated models that the first release pickled open as those of today."""

import copy
import io
import lzma
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import processes
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill.integrations.transformers import _forward, _sharing, _source, accelerate

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values`")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "models"
WRITER = SimpleNamespace(**runpy.run_path(str(FIXTURE / "write.py")))
RECORDS = pickle.loads(lzma.decompress((FIXTURE / "pickles.xz").read_bytes()))


def opened(case, form="pickle-used"):
    """With the attributes that later releases of transformers and torch have added."""
    data = RECORDS[case][form]
    is_torch = form.startswith("torch")
    model = torch.load(io.BytesIO(data), weights_only=False) if is_torch else pickle.loads(data)
    stock = WRITER.stock(WRITER.CASES[case][0])
    pairs = [(model.get_submodule(name), module) for name, module in stock.named_modules()]
    for old, new in [*pairs, (model.config, stock.config)]:
        vars(old).update(vars(new) | vars(old))
    return model


def gives_stored_logits(model, case):
    assert_close(WRITER.logits(model), torch.tensor(RECORDS[case]["logits"]))


def outline(model):
    """All that `accelerate` changes."""
    return {
        name: (
            type(module),
            module.training,
            {key for key in vars(module) if key.startswith(("_kernmill", "forward", "resize"))},
            len(module._load_state_dict_pre_hooks),
            hasattr(module, "config") and module.config is model.config,
        )
        for name, module in model.named_modules()
    }


@pytest.mark.parametrize("form", ["pickle-fresh", "pickle-used", "torch-fresh", "torch-used"])
@pytest.mark.parametrize("case", WRITER.CASES)
def test_it_gives_its_logits_and_is_like_one_accelerated_now(case, form, monkeypatch):
    # 0.1.0 also quantized the linears whose weights Bloom may read, and they stay so.
    monkeypatch.setattr(_source, "weights_read", lambda kind: set())
    model, new = opened(case, form), WRITER.accelerated(case)
    assert outline(model) == outline(new)
    assert model.config._attn_implementation == new.config._attn_implementation
    shared = _sharing.viewed(model.config)
    assert "kernmill" not in (shared._attn_implementation, shared._experts_implementation)
    gives_stored_logits(model, case)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        gives_stored_logits(twin, case)


@pytest.mark.parametrize("case", ["llama-None", "llama-int4", "mixtral-None", "mixtral-int4"])
def test_its_layers_run_as_one_call(case, monkeypatch):
    model = opened(case)
    monkeypatch.setattr(_forward.Mlp, "forward", None)
    monkeypatch.setattr(_forward.Experts, "forward", None)
    gives_stored_logits(model, case)


def test_its_experts_run_by_themselves_under_a_hook():
    model, calls = opened("mixtral-int4", "pickle-fresh"), []
    model.model.layers[0].mlp.experts.register_forward_hook(lambda *_: calls.append(1))
    gives_stored_logits(model, "mixtral-int4")
    assert len(calls) == 2


@torch.no_grad()
def test_it_follows_changes_and_refuses_those_that_it_cannot():
    model, new = opened("llama-int4"), WRITER.accelerated("llama-int4")
    for each in (model, new):
        WRITER.logits(each)
        each.model.embed_tokens.weight[16:].neg_()
        each.model.layers[0].self_attn.scaling = 1.0
    assert_close(WRITER.logits(model), WRITER.logits(new))
    with pytest.raises(km.UnsupportedError, match="load the weights before"):
        model.load_state_dict(WRITER.stock("llama").state_dict(), strict=False)
    with pytest.raises(km.UnsupportedError, match="resize the embeddings before"):
        model.resize_token_embeddings(64)
    with pytest.raises(km.ArgumentError, match="not accelerated yet"):
        accelerate(model)


def test_a_head_is_not_tied_on_the_word_of_the_config():
    data, key = RECORDS["mixtral-int4"]["pickle-fresh"], b"tie_word_embeddings" + pickle.MEMOIZE
    model = pickle.loads(data.replace(key + pickle.NEWFALSE, key + pickle.NEWTRUE))
    assert model.config.tie_word_embeddings
    x = torch.eye(2, 32)
    assert torch.equal(copy.deepcopy(model).lm_head(x), model.lm_head(x))


def test_a_submodule_opens_without_its_model():
    record = RECORDS["llama-int4"]
    mlp = pickle.loads(record["mlp"])
    assert_close(mlp(torch.eye(2, 32)), torch.tensor(record["mlp-result"]))
    assert isinstance(mlp, _forward.Mlp)


def test_it_opens_in_a_program_that_has_not_imported_kernmill():
    program = """
        import lzma, pickle, sys
        model = pickle.loads(pickle.load(lzma.open(sys.argv[1]))["mixtral-None"]["pickle-fresh"])
        print(type(model.model.layers[0].mlp.experts).__bases__[0].__name__)
    """
    assert processes.python(program, str(FIXTURE / "pickles.xz")).split() == ["Experts"]
