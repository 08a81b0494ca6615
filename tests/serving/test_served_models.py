"""Tiny models of each kind in real vLLM, against `transformers`. On a GPU if there is one."""

import json
import re

import pytest
import served_checkpoints
import served_models as served
import torch
from safetensors.torch import save_file

import kernmill as km


@pytest.fixture
def llama(tmp_path):
    (model := served.model("llama")).save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("name", ["llama", "gemma2", "granitemoe", "deepseek_v3", "qwen2"])
def test_a_model_gives_the_tokens_of_transformers(name, tmp_path):
    (model := served.model(name)).save_pretrained(tmp_path)
    with served.engine(tmp_path) as llm:
        print(report := served.report(llm))
        built = len(km.kernels_used())
        served.check(model, served.generate(llm))
        again = served.generate(llm, served.prompts()[3:4])
        served.check(model, again)
        assert again[0].num_cached_tokens == 128
        served.generate(llm, temperature=0.7, top_p=0.9, repetition_penalty=1.2, prompt_logprobs=1)
        assert len(km.kernels_used()) == built
        layers = model.config.num_hidden_layers
        assert f"{layers} of {layers} decoder layers are one call each" in report


@pytest.mark.parametrize(
    ("name", "method", "held"),
    [
        ("llama", "awq", "3 QKVParallelLinear in int4"),
        ("qwen2", "gptq", "2 QKVParallelLinear in int4"),
        ("qwen3_moe", "compressed-tensors", "2 RoutedExperts in int4"),
        ("llama", "modelopt", "3 MergedColumnParallelLinear in nvfp4"),
        ("gpt_oss", "mxfp4", "2 GptOssRoutedExperts in mxfp4"),
    ],
)
def test_a_quantized_checkpoint_gives_the_tokens_of_its_values(name, method, held, tmp_path):
    model = served_checkpoints.write(served.model(name), method, tmp_path)
    with served.engine(tmp_path) as llm:
        print(report := served.report(llm))
        served.check(model, served.generate(llm))
        assert held in report


def test_an_fp8_checkpoint_rounds_its_activations_and_its_cache(tmp_path):
    model = served_checkpoints.write(served.model("llama"), "fp8", tmp_path)
    with served.engine(tmp_path, kv_cache_dtype="fp8") as llm:
        errors = served.errors(model, served.generate(llm))
        assert "3 QKVParallelLinear in fp8" in served.report(llm)
    # Three bits of mantissa are about 3% of a number, and the logits are about 1.
    assert 0.005 < errors.median() < 0.1 and errors.max() < 0.4


def _rounded(model):
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            parameter.data = km.quantize(parameter.data, "int4", group=32).dequantize()
    return model


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_reloaded_weights_take_effect(quantize, llama, tmp_path):
    (other := served.model("llama", seed=1)).save_pretrained(tmp_path / "other")
    expected = _rounded if quantize else lambda model: model
    with served.engine(tmp_path, {"quantize": quantize}, enable_prefix_caching=False) as llm:
        served.check(expected(llama), served.generate(llm))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "other")})
        served.check(expected(other), served.generate(llm))
        weight = llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj.weight)[0]
        assert weight.untyped_storage().nbytes() // weight.itemsize == (256 if quantize else 256**2)


def test_replaced_parameters_and_modules_take_effect(llama, tmp_path):
    def change(model):
        layer = model.model.layers[1]
        for module in layer.mlp.down_proj, layer.input_layernorm:
            module.weight = torch.nn.Parameter(module.weight.data.flip(0), requires_grad=False)
        model.model.layers[2].post_attention_layernorm = layer.post_attention_layernorm

    with served.engine(tmp_path, enforce_eager=True) as llm:
        llm.apply_model(change)
        change(llama)
        served.check(llama, served.generate(llm))


def test_speculation_changes_no_token(llama, tmp_path):
    """Few tokens are allowed, so that the text repeats itself."""
    few, texts = {"allowed_token_ids": [5, 6, 7], "count": 40}, served.prompts((4, 9, 70))
    drawn = few | {"temperature": 0.5, "seed": 3, "frequency_penalty": 0.1}
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3, "num_speculative_tokens": 3}
    options = {"speculative_config": {"method": "ngram", **lookup}, "disable_log_stats": False}
    with served.engine(tmp_path, **options) as llm:
        served.check(llama, served.generate(llm, count=30))
        fast = [served.tokens(served.generate(llm, texts, **how)) for how in (few, drawn)]
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    accepted = counts["vllm:spec_decode_num_accepted_tokens"]
    assert 20 < accepted < counts["vllm:spec_decode_num_draft_tokens"]
    if not served.ON_GPU:  # In bf16 a token depends on its batch.
        with served.engine(tmp_path) as llm:
            assert fast == [served.tokens(served.generate(llm, texts, **h)) for h in (few, drawn)]


@pytest.mark.skipif(served.ON_GPU, reason="it downloads a tokenizer")
def test_drafts_obey_a_grammar(tmp_path):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    served.model("llama", vocab_size=49152).save_pretrained(tmp_path)
    lookup = {"method": "ngram", "prompt_lookup_max": 1, "num_speculative_tokens": 3}
    options = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "skip_tokenizer_init": False}
    pattern = r"(1[23],){12}"
    wanted = StructuredOutputsParams(regex=pattern)
    sampling = SamplingParams(seed=1, max_tokens=60, structured_outputs=wanted)
    with served.engine(
        tmp_path, speculative_config=lookup, disable_log_stats=False, **options
    ) as llm:
        results = llm.generate(["12,13,14,", "One"], sampling, use_tqdm=False)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"] > 0
    assert all(re.fullmatch(pattern, result.outputs[0].text) for result in results)


def _adapter(number, folder):
    """Writes one in PEFT's format, and gives the model with it merged in."""
    model, tensors = served.model("llama"), {}
    torch.manual_seed(number)
    for name, layer in model.named_modules():
        if name.endswith(("q_proj", "v_proj", "up_proj", "down_proj")):
            down, up = torch.randn(16, layer.in_features), torch.randn(layer.out_features, 16)
            down, up = ((x / 16).to(served.DTYPE).float() for x in (down, up))
            tensors |= {f"base_model.model.{name}.lora_A.weight": down}
            tensors |= {f"base_model.model.{name}.lora_B.weight": up}
            layer.weight.data += 2 * up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    config = {"r": 16, "lora_alpha": 32, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def test_each_request_of_a_batch_gets_its_own_adapter(llama, tmp_path):
    from vllm.lora.request import LoRARequest

    models = [llama, *(_adapter(number, tmp_path / str(number)) for number in (1, 2))]
    adapters = [None, *(LoRARequest(str(n), n, str(tmp_path / str(n))) for n in (1, 2))]
    with served.engine(tmp_path, enable_lora=True, max_loras=2) as llm:
        print(served.report(llm))
        built = len(km.kernels_used())
        results = served.generate(llm, served.prompts((9, 70, 20) * 2), lora=adapters * 2)
        assert len(km.kernels_used()) == built
    for number, model in enumerate(models):
        served.check(model, results[number::3])


@pytest.mark.skipif(served.ON_GPU, reason="each rank would need a card")
def test_two_ranks_share_a_model(tmp_path):
    model = served_checkpoints.write(served.model("gpt_oss"), "mxfp4", tmp_path)
    with served.engine(tmp_path, tensor_parallel_size=2) as llm:
        served.check(model, served.generate(llm))
        assert "2 of 2 decoder layers are one call each" in served.report(llm)
