"""`accelerate` on architectures that it has no list of, and on the ways that models are called."""

import copy
import sys

import pytest
import tiny_models as tiny
import torch
import transformers
from tiny_models import dequantized, generate, pair, prompts, same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kernmill as km
from kernmill.integrations.transformers import accelerate

pytestmark = [
    pytest.mark.filterwarnings("error::kernmill.SlowPathWarning"),
    pytest.mark.filterwarnings("ignore:`past_key_values`"),
]
QUICK, LONG = ("gpt_oss", "qwen3_5_text"), pytest.mark.long
IDS = torch.arange(2, 20).view(2, 9)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Products(TorchDispatchMode):
    """The widths of the products, convolutions and attention that torch computes."""

    def __init__(self):
        super().__init__()
        self.widths = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if any(word in func.__name__ for word in ("mm", "convolution", "attention", "solve")):
            self.widths.add((out[0] if isinstance(out, tuple) else out).shape[-1])
        return out


def skip_without(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=LONG) for n in tiny.OTHERS]
)
def test_all_but_routers_run_on_kernmill_and_generate_as_before(name):
    skip_without(name)
    (stock, fast, report), inputs = pair(name), prompts(9, 4, 1)
    is_fused = "one call for the whole layer" in report.replaced.values()
    assert is_fused == (name not in ("llama4_text", "gemma4_text", "gpt2"))
    same(generate(fast, inputs), generate(stock, inputs))
    with Products() as products:
        fast(IDS[:, :1], past_key_values=fast(IDS).past_key_values)
    assert products.widths <= {4, 9, 1}  # Routers, and the angles of 9 positions or 1.


@LONG
def test_whisper():
    sizes = {"d_model": 64, "vocab_size": 96, "num_mel_bins": 8, "max_source_positions": 6}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
    config = transformers.WhisperConfig(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    stock = tiny.randomized(transformers.WhisperForConditionalGeneration(config))
    fast, sound = copy.deepcopy(stock), torch.randn(2, 8, 12)
    left = {type(fast.get_submodule(name)).__name__ for name in accelerate(fast).left}
    assert not {name for name in left if "Attention" in name or "Linear" in name}

    def steps(model):
        first = model(sound, decoder_input_ids=IDS, use_cache=True)
        cache = first.past_key_values
        return first.logits, model(
            sound, decoder_input_ids=IDS[:, :1], past_key_values=cache
        ).logits

    same(steps(fast), steps(stock))


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "gpt2"])
@LONG
def test_matrices_that_are_stored_transposed_are_quantized_and_saved(name, tmp_path):
    stock, fast, _ = pair(name, "int4", symmetric=False)
    stock.lm_head.weight = nn.Parameter(stock.lm_head.weight.clone())
    same(fast(IDS).logits, dequantized(stock, fast)(IDS).logits)
    stock, fast, _ = pair(name)
    for folder, model in ("stock", stock), ("fast", fast):
        model.save_pretrained(tmp_path / folder)
    saved = [(tmp_path / each / "model.safetensors").read_bytes() for each in ("stock", "fast")]
    assert saved[0] == saved[1]


def test_a_gate_of_the_models_own_runs_between_two_kernels():
    stock, fast, _ = pair("gpt_oss", "int4", symmetric=False)
    for model in dequantized(stock, fast), fast:
        model(IDS)
        model.model.layers[0].mlp.experts.limit = 0.5
    same(fast(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("piece", ["causal_conv1d_fn", "apply_mask_to_padding_states"])
def test_a_recurrent_layer_follows_a_patch_of_its_file(piece, monkeypatch):
    stock, fast, _ = pair("lfm2")
    before, code = fast(IDS).logits, sys.modules[type(stock).__module__]
    function = getattr(code, piece)
    monkeypatch.setattr(code, piece, lambda *args, **kwargs: 2 * function(*args, **kwargs))
    same(fast(IDS).logits, stock(IDS).logits)
    assert not torch.allclose(fast(IDS).logits, before)


@pytest.mark.parametrize("kind", ["truths", "terms", "terms by head"])
def test_a_mask_of_four_axes(kind):
    stock, fast, _ = pair("qwen2")
    stock.set_attn_implementation("sdpa")
    for tokens in 9, 5, 1:
        mask = (torch.rand(2, 1, tokens, tokens) < 0.5) | torch.eye(tokens, dtype=torch.bool)
        if kind != "truths":
            terms = torch.randn(1, 4 if "head" in kind else 1, tokens, tokens)
            mask = terms.where(mask[:1], torch.finfo(torch.float32).min)
        same(fast(IDS[:, :tokens], mask).logits, stock(IDS[:, :tokens], mask).logits)
    with pytest.raises(
        km.ArgumentError, match=r"attention_mask: expected shape \[2, 1 or 4, 9, 9\]"
    ):
        fast(IDS, torch.ones(2, 1, 3, 9, dtype=torch.bool))


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_stay_apart(by, quantize):
    fast, pieces = pair("mistral", quantize)[1], (IDS[:1], IDS[1:, :4])
    options = {"position_ids": torch.tensor([[*range(9), *range(4)]]), "use_cache": False}
    if by == "cu_seq_lens":
        starts = torch.tensor([0, 9, 13], dtype=torch.int32)
        options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": True}
    expected = torch.cat([fast(piece).logits for piece in pieces], 1)
    same(fast(torch.cat(pieces, 1), **options).logits, expected)


@pytest.mark.parametrize(("name", "quantize"), [("qwen2", "int4"), ("gemma2", None)])
def test_generate_batch(name, quantize):
    fast, requests = pair(name, quantize)[1], [IDS[0].tolist(), [5, 6], IDS[1, :7].tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)
    results = fast.generate_batch(requests, settings, batching, progress_bar=False)
    expected = [generate(fast, {"input_ids": torch.tensor([r])}, 5)[0][0, -5:] for r in requests]
    assert [each.generated_tokens for each in results.values()] == [e.tolist() for e in expected]
    assert fast.config._attn_implementation == "kernmill"


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("is_first", [False, True])
def test_lora_before_or_after(is_first, quantize):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        settings = peft.LoraConfig(
            r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, settings).eval()

    stock, fast, _ = pair("qwen2", quantize)
    if is_first:
        wrapped = adapted(copy.deepcopy(stock))
        report = accelerate(wrapped, quantize)
        assert ("int4" in report.replaced["model.layers.0.mlp.up_proj.base_layer"]) == bool(
            quantize
        )
    expected = adapted(dequantized(stock, fast))(IDS).logits
    wrapped = wrapped if is_first else adapted(fast)
    same(wrapped(IDS).logits, expected)
    if quantize:
        with pytest.raises(km.UnsupportedError, match="merging an adapter"):
            wrapped.merge_and_unload()
    else:
        same(wrapped.merge_and_unload()(IDS).logits, expected)


@pytest.mark.parametrize(("name", "quantize"), [("gpt_oss", None), ("qwen2", "int4")])
@LONG
def test_it_compiles_as_one_graph(name, quantize):
    fast = tiny.model(name, tie_word_embeddings=True)
    accelerate(fast, quantize)
    inputs, static = prompts(9, 4), {"cache_implementation": "static", "tokens": 3}
    expected = generate(fast, inputs, **static)
    targets = set()

    def backend(graph, examples):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    fast.forward = torch.compile(fast.forward, fullgraph=True, backend=backend)
    same(generate(fast, inputs, **static), expected)
    same(fast(IDS).logits, type(fast).forward(fast, IDS).logits)
    assert any("kernmill_transformers.attend" in target for target in targets)
    assert not any("softmax" in t or "scaled_dot" in t for t in targets) or name == "gpt_oss"
