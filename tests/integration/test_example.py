"""examples/generate.py, on a real model."""

import re
import sys
from pathlib import Path

import processes
import pytest
import tiny_models
import torch
import transformers
from llama import Model, Sequence

import kernmill as km

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")
def test_64_greedy_tokens_equal_those_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    source = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": "Explain in a paragraph why the sky is blue."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    expected = source.generate(**inputs, max_new_tokens=64, do_sample=False)[0, len(prompt) :]

    sequence = Sequence(Model(source, "cpu"), len(prompt) + 64)
    assert list(sequence.greedy(prompt, 64)) == expected.tolist()


@pytest.mark.long
def test_the_script_answers_with_quantized_weights():
    options = "--quantize", "int8", "--tokens", 16, "--prompt", "What is the capital of France?"
    output = processes.run(sys.executable, SCRIPT, *options)
    assert "Paris" in output and re.search(r"decode: \d+ tokens, [\d.]+ tokens/s", output)


def test_the_script_names_a_model_that_it_cannot_run(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    process = processes.start(sys.executable, SCRIPT, "--model", tmp_path)
    _, errors = processes.finish(process, status=2)
    assert "expected a llama" in errors and "got gpt2" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("rope_type", lambda m: m.config.rope_parameters.update(rope_type="longrope")),
        ("rotary_factor", lambda m: m.config.rope_parameters.update(partial_rotary_factor=0.5)),
        ("is_causal", lambda m: m.config.update({"is_causal": False})),
        ("sliding_window", lambda m: m.config.update({"sliding_window": 4})),
        ("weight_scale", lambda m: m.lm_head.register_buffer("weight_scale", torch.ones(1))),
    ],
)
def test_a_setting_or_tensor_that_would_be_skipped_is_refused(key, change):
    change(model := tiny_models.model("qwen2"))
    with pytest.raises(km.UnsupportedError, match=key):
        Model(model, "cpu")
