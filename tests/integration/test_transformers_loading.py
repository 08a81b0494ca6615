"""`from_pretrained`, `save_pretrained` and `kernmill generate`, on checkpoints of small models."""

import copy
import json

import gguf
import processes
import pytest
import safetensors.torch
import tiny_models as tiny
import tokenizers
import torch
import transformers
from tiny_models import dequantized, pair, same

import kernmill as km
from kernmill._cli import main
from kernmill._conformance import packers
from kernmill.integrations.transformers import accelerate, from_pretrained
from kernmill.integrations.transformers._quantized import Quantized

pytestmark = pytest.mark.filterwarnings("error:.* is expanded")
IDS = torch.arange(2, 20).view(2, 9)
TOKENS = [*map(chr, range(33, 127)), "ab", "<end>"]
Kind = gguf.GGMLQuantizationType
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def packed(model):
    return {n: m.value.format for n, m in model.named_modules() if isinstance(m, Quantized)}


def rewrite(folder, change, **settings):
    """Of a folder that `save_pretrained` wrote."""
    tensors = safetensors.torch.load_file(file := folder / "model.safetensors")
    tensors = {name: each.contiguous().clone() for name, each in change(tensors).items()}
    safetensors.torch.save_file(tensors, file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def write_awq(name, folder):
    """Gives the stock model with the values that it stored."""
    tiny.model(name).save_pretrained(folder)
    stored = {}

    def quantized(tensors):
        for name, each in tensors.items():
            if each.ndim == 2 and "layers" in name and len(each) > 4:
                parts, tensors[name] = packers.awq(*each.shape, 32)
                stored.update({name.replace("weight", part): t for part, t in parts.items()})
            else:
                stored[name] = each
        return tensors

    rewrite(folder, quantized)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rewrite(folder, lambda _: stored, quantization_config=AWQ)
    pairs = tokenizers.models.BPE({token: n for n, token in enumerate(TOKENS)}, [("a", "b")])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pairs))
    tokenizer.save_pretrained(folder)
    return stock


def write_gguf(name, folder, architecture=None, stretch=None, **numbers):
    """As llama.cpp's converter does. v has another type than q and k, as in its mixtures."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    changes = {"rope_parameters": rope | (stretch or {}), "max_position_embeddings": 64}
    if name == "gemma3_text":
        kinds = {"full_attention": rope, "sliding_attention": rope | {"rope_theta": 1e4}}
        changes |= {"rope_parameters": kinds, "query_pre_attn_scalar": 16, "layer_types": None}
    model = tiny.model(name, tie_word_embeddings="moe" not in name, **changes)
    own = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}.get(name, name)
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture or own)
    writer.add_embedding_length(64), writer.add_feed_forward_length(96), writer.add_block_count(2)
    writer.add_context_length(64), writer.add_head_count(4), writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps), writer.add_rope_freq_base(500.0)
    if name == "qwen3_moe":
        writer.add_expert_count(4), writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(96)
    if name == "gemma3_text":
        writer.add_sliding_window(tiny.WINDOW)
    for key, number in numbers.items():
        writer.add_float32(key, number)
    writer.add_tokenizer_model("gpt2"), writer.add_token_list(TOKENS)
    writer.add_token_types([1] * (len(TOKENS) - 1) + [3]), writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(TOKENS) - 1), writer.add_eos_token_id(len(TOKENS) - 1)
    if stretch:
        factors = 500.0 ** -torch.arange(0, 1, 1 / 8) / model.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    kind = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == own)
    names = gguf.get_tensor_name_map(kind, 2)
    for key, parameter in model.named_parameters():
        is_dense = parameter.dim() == 1 or len(parameter.flatten(0, -2)) == 4
        kind = Kind.F32 if is_dense else Kind.Q4_0 if "v_proj" in key else Kind.Q8_0
        offset = int(name == "gemma3_text" and "norm" in key)
        data = gguf.quants.quantize(parameter.detach().numpy() + offset, kind)
        parameter.copy_(torch.tensor(gguf.quants.dequantize(data, kind)) - offset)
        if heads := (name == "llama") * (4 * ("q_proj" in key) + 2 * ("k_proj" in key)):
            data = data.reshape(heads, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        pieces = {names.get_name(key, (".weight",)): data}
        if "experts" in key:
            stems = key.rpartition(".")[2].split("_")[:-1]
            halves = torch.from_numpy(data).chunk(len(stems), 1)
            prefix = f"blk.{key.split('.')[2]}.ffn"
            pieces = {
                f"{prefix}_{s}_exps.weight": h.contiguous().numpy()
                for s, h in zip(stems, halves, strict=True)
            }
        for stored, piece in pieces.items():
            writer.add_tensor(stored, piece, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return model, folder / "model.gguf"


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_a_quantized_folder_stays_packed(name, tmp_path):
    stock, model = write_awq(name, tmp_path), from_pretrained(tmp_path)
    same(model(IDS).logits, stock(IDS).logits)
    assert len(packed(model)) == (12 if name == "mixtral" else 14)
    assert "int4 in groups of 32 with zero points" in str(model.kernmill_report)
    assert not hasattr(model.config, "quantization_config")


def test_gpt_oss_as_it_is_published(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (stock := tiny.model("gpt_oss")).save_pretrained(tmp_path)

    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, k, n = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stock.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        return tensors

    rewrite(tmp_path, quantized, quantization_config={"quant_method": "mxfp4"})
    same((model := from_pretrained(tmp_path))(IDS).logits, stock(IDS).logits)
    assert [*packed(model).values()] == ["mxfp4"] * 4


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 16


@pytest.mark.parametrize(
    ("name", "stretch"), [("llama", LLAMA3), ("qwen3_moe", None), ("gemma3_text", None)]
)
def test_a_gguf_file_stays_packed(name, stretch, tmp_path):
    stock, path = write_gguf(name, tmp_path, stretch=stretch)
    same((model := from_pretrained(path))(IDS).logits, stock(IDS).logits)
    assert all(parameter.numel() <= 4 * 64 for parameter in model.parameters())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("moe" not in name)
    with pytest.raises(km.ArgumentError, match="ids: expected"):
        model(-IDS // 19)


def test_a_gguf_file_that_cannot_run_is_named(tmp_path):
    with pytest.raises(km.UnsupportedError, match="got 'falcon'"):
        from_pretrained(write_gguf("llama", tmp_path, "falcon")[1])
    for key in "rope.scaling.factor", "rope.dimension_count", "attention.scale":
        with pytest.raises(km.UnsupportedError, match=key):
            from_pretrained(write_gguf("llama", tmp_path, **{f"llama.{key}": 8})[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {n: each for n, each in t.items() if "lm_head" not in n},
            r"lm_head\S+ it is missing",
        ),
        (
            lambda t: t | {"lm_head.weight": torch.ones(96, 32)},
            r"lm_head\S+ expected shape \[96, 64\]",
        ),
        (lambda t: t | {"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "has no such bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(change, message, tmp_path):
    write_awq("qwen2", tmp_path), rewrite(tmp_path, change)
    with pytest.raises(km.Error, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("is_tied", [False, True])
def test_quantizing_while_reading_equals_accelerate(is_tied, tmp_path):
    (late := tiny.model("qwen2_moe", tie_word_embeddings=is_tied)).save_pretrained(tmp_path)
    early, report = from_pretrained(tmp_path, "int4"), accelerate(late, "int4")
    assert early.kernmill_report == report
    torch.testing.assert_close(early.state_dict(), late.state_dict(), rtol=0, atol=0)
    same(early(IDS).logits, late(IDS).logits)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_state_dict_loads_into_a_model_of_the_same_encodings(is_tied):
    models = [tiny.model("qwen2_moe", tie_word_embeddings=is_tied) for _ in range(3)]
    for model, symmetric in zip(models, (True, True, False), strict=True):
        accelerate(model, "int4", symmetric=symmetric)
    models[1](IDS)
    state = safetensors.torch.load(
        safetensors.torch.save(
            copy.deepcopy({n: t.clone() for n, t in models[0].state_dict().items()})
        )
    )
    models[1].load_state_dict(state)
    assert torch.equal(models[1](IDS).logits, models[0](IDS).logits)
    with pytest.raises(RuntimeError, match=r"expected int4.* asymmetric"):
        models[2].load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "quantize", "options"),
    [
        ("mixtral", "int4", {}),
        ("qwen2", "int3", {"symmetric": False}),
        ("qwen2", "int8", {"act_quant": "int8"}),
        ("qwen2", "fp8", {}),
        ("qwen2", "nvfp4", {}),
        ("qwen2", "mxfp4", {}),
    ],
)
@pytest.mark.long
def test_a_saved_model_opens_in_stock_transformers(name, quantize, options, tmp_path):
    pytest.importorskip("compressed_tensors")
    stock, fast, _ = pair(name, quantize, **options)
    fast.save_pretrained(tmp_path)
    assert not hasattr(fast.config, "quantization_config")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    if "fp4" in quantize:  # The library decodes those to bf16.
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    actual, expected = theirs(IDS).logits, dequantized(stock, fast)(IDS).logits
    is_rounded = "fp4" in quantize or "act_quant" in options
    assert (actual - expected).norm() / expected.norm() < (0.05 if is_rounded else 1e-4)
    ours = from_pretrained(tmp_path)
    assert packed(ours) == packed(fast)
    for key in packed(fast):
        held, expected = ours.get_submodule(key), fast.get_submodule(key)
        torch.testing.assert_close(held.value.dequantize(), expected.value.dequantize())
        assert held.rounding == expected.rounding


def test_what_compressed_tensors_lacks_is_saved_dense(tmp_path):
    stock, path = write_gguf("llama", tmp_path)
    with pytest.warns(UserWarning, match="2 weights, such as model.embed_tokens.weight, are saved"):
        from_pretrained(path).save_pretrained(tmp_path / "saved")
    same(from_pretrained(tmp_path / "saved")(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_command_streams_an_answer(is_gguf, tmp_path, capsys):
    stock, path = (
        write_gguf("llama", tmp_path) if is_gguf else (write_awq("qwen2", tmp_path), tmp_path)
    )
    prompt = torch.tensor([[TOKENS.index("c"), TOKENS.index("ab")]])
    answer = [TOKENS[n] for n in stock.generate(prompt, max_new_tokens=4, do_sample=False)[0, 2:]]
    assert main(["generate", str(path), "--prompt", "cab", "--tokens", "4"]) == 0
    text, rates = capsys.readouterr().out.split("\n\n")
    assert text.replace(" ", "") == "".join(answer)
    assert rates.startswith("prefill: 2 tokens") and "decode: 3 tokens" in rates
    assert main(["generate", str(tmp_path / "absent"), "--prompt", "cab"]) == 2
    assert "is no file or folder" in capsys.readouterr().err


@pytest.mark.long
def test_loading_takes_little_more_memory_than_the_packed_model(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    tiny.model("qwen2", torch.bfloat16, **sizes).save_pretrained(tmp_path / "large")
    tiny.model("qwen2", torch.bfloat16, **sizes | {"num_hidden_layers": 1}).save_pretrained(
        tmp_path / "small"
    )
    program = """
        import sys
        from pathlib import Path
        from kernmill.integrations.transformers import from_pretrained

        def memory(key):
            return 1024 * int(Path("/proc/self/status").read_text().split(key)[1].split()[1])

        from_pretrained(f"{sys.argv[1]}/small", "int4")  # For its imports and kernels.
        Path("/proc/self/clear_refs").write_text("5")
        before, model = memory("VmRSS"), from_pretrained(f"{sys.argv[1]}/large", "int4")
        print(memory("VmHWM") - before, sum(t.nbytes for t in model.state_dict().values()))
    """
    peak, size = map(int, processes.python(program, str(tmp_path)).split())
    assert peak < 1.2 * size + 2 * 1024 * 4096


@pytest.mark.long
def test_a_gguf_architecture_that_transformers_describes_equals_its_own_reading(tmp_path):
    """Qwen3.5's rows and columns are in another order there. The tensors are random."""
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers.integrations.gguf.utils")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen35")
    sizes = {"context_length": 64, "embedding_length": 64, "feed_forward_length": 96}
    sizes |= {"block_count": 2, "full_attention_interval": 2, "rope.dimension_count": 8}
    sizes |= {
        f"attention.{k}": n
        for k, n in (("head_count", 4), ("head_count_kv", 2), ("key_length", 16))
    }
    sizes |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
    for key, size in (sizes | {"ssm.time_step_rank": 4, "ssm.inner_size": 64}).items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6), writer.add_rope_freq_base(500.0)
    writer.add_rope_dimension_sections([2, 1, 1, 0]), writer.add_token_list(TOKENS)
    shapes = {"token_embd": (96, 64), "output_norm": (64,)}
    mlp = {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    mlp |= {"attn_norm": (64,), "post_attention_norm": (64,)}
    linear = {"attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_out": (64, 64), "ssm_norm": (16,)}
    linear |= {"ssm_alpha": (4, 64), "ssm_beta": (4, 64), "ssm_conv1d": (128, 4)}
    full = {"attn_q": (128, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
    full |= {"attn_q_norm": (16,), "attn_k_norm": (16,)}
    for n, own in enumerate((linear, full)):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in (own | mlp).items()}
    for name, shape in shapes.items():
        kind = Kind.Q8_0 if len(shape) == 2 and shape[1] >= 32 else Kind.F32
        values = torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 2 else 1)
        writer.add_tensor(
            f"{name}.weight", gguf.quants.quantize(values.numpy(), kind), raw_dtype=kind
        )
    writer.add_tensor("blk.0.ssm_a", -torch.rand(4).numpy())
    writer.add_tensor("blk.0.ssm_dt.bias", torch.randn(4).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        gguf_file="m.gguf",
        quantization_config=transformers.GgufConfig(dequantize=True),
        use_kernels=False,
    )
    same((model := from_pretrained(tmp_path / "m.gguf"))(IDS).logits, stock(IDS).logits)
    assert "model.layers.0.linear_attn.out_proj.weight" in packed(model)
