"""examples/generate.py, on quantized checkpoints of a small model."""

import json
import sys

import checkpoints
import generate
import gguf
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from llama import Model, Sequence

import kernmill as km
from kernmill._conformance import packers

PROMPT, HEADS, KV_HEADS = [5, 1, 44, 7, 19], 4, 2
TOKENS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "<end>"]
Kind = gguf.GGMLQuantizationType


@pytest.fixture
def model():
    config = transformers.LlamaConfig(
        vocab_size=len(TOKENS),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=32,
        rope_theta=500.0,
        rms_norm_eps=0.01,
        tie_word_embeddings=True,
    )
    made = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in made.parameters():
        parameter.normal_(std=0.3)
    return made


def write_awq(model, folder):
    """Like the next, it leaves the model with the values that it stored."""
    tensors = {}
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parts, values = packers.awq(*parameter.shape, 32)
            parameter.copy_(values)
            tensors |= {name.replace("weight", part): t.contiguous() for part, t in parts.items()}
        else:
            tensors[name] = parameter
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    config = model.config.to_dict() | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    pairs = tokenizers.models.BPE({token: n for n, token in enumerate(TOKENS)}, [("a", "b")])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pairs))
    tokenizer.save_pretrained(folder)
    return folder


def write_gguf(model, folder, architecture="llama", **numbers):
    """v has another type than q and k, as in llama.cpp's mixtures."""
    config, writer = model.config, gguf.GGUFWriter(folder / "model.gguf", architecture)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(1), writer.add_context_length(config.max_position_embeddings)
    writer.add_head_count(HEADS), writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps), writer.add_rope_freq_base(500.0)
    for key, number in numbers.items():
        writer.add_float32(key, number)
    writer.add_tokenizer_model("gpt2"), writer.add_token_list(TOKENS)
    writer.add_token_types([1] * (len(TOKENS) - 1) + [3]), writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(TOKENS) - 1), writer.add_eos_token_id(len(TOKENS) - 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, parameter in model.named_parameters():
        kind = Kind.F32 if parameter.dim() == 1 else Kind.Q4_0 if "v_proj" in name else Kind.Q8_0
        data = gguf.quants.quantize(parameter.numpy(), kind)
        parameter.copy_(torch.tensor(gguf.quants.dequantize(data, kind)))
        if heads := HEADS * ("q_proj" in name) + KV_HEADS * ("k_proj" in name):
            data = data.reshape(heads, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


@pytest.mark.parametrize("write", [write_awq, write_gguf])
def test_logits_equal_those_of_the_dequantized_model(write, model, tmp_path, monkeypatch, capsys):
    path = write(model, tmp_path)
    source, tokenizer, _ = checkpoints.read(str(path), torch.float32)
    ours = Model(source, "cpu")
    assert isinstance(ours.layers[0].down.parts[0].weight, km.Weight)
    logits = Sequence(ours, 16).prefill(PROMPT)
    torch.testing.assert_close(
        logits, model(torch.tensor([PROMPT])).logits[0, -1], rtol=0, atol=1e-4
    )

    prompt = torch.tensor([[TOKENS.index("c"), TOKENS.index("ab")]])
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 2:]
    flags = ["--model", str(path), "--dtype", "f32", "--prompt", "cab", "--tokens", "4"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *flags])
    generate.generate(generate.parse_arguments(), None)
    assert capsys.readouterr().out.startswith(f"{tokenizer.decode(expected)}\n\nprefill: 2 tokens")


def test_a_gguf_file_that_cannot_run_is_named(model, tmp_path):
    with pytest.raises(km.UnsupportedError, match="got falcon"):
        checkpoints.read(str(write_gguf(model, tmp_path, "falcon")), torch.float32)
    with pytest.raises(km.ArgumentError, match=r"absent\.gguf"):
        checkpoints.read(str(tmp_path / "absent.gguf"), torch.float32)


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.dimension_count", "attention.scale"])
def test_a_gguf_key_that_would_change_the_numbers_is_refused(key, model, tmp_path):
    with pytest.raises(km.UnsupportedError, match=key):
        checkpoints.read(str(write_gguf(model, tmp_path, **{f"llama.{key}": 8})), torch.float32)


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
def test_a_setting_or_tensor_that_would_be_skipped_is_refused(key, change, model):
    change(model)
    with pytest.raises(km.UnsupportedError, match=key):
        Model(model, "cpu")
