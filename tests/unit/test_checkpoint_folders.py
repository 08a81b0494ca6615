"""Which of a folder's files `km.formats.load` reads, and what it makes of each key of a config."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

import kernmill as km
from kernmill import formats
from kernmill._conformance import packers

INDEX = "model.safetensors.index.json"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 32]}
GPTQMODEL = {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:7.3.4"]}}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
DYNAMIC = INT8 | {"strategy": "token", "dynamic": True}


def write(folder, files):
    for name, content in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(content))
        elif name.endswith(".bin"):
            torch.save(content, folder / name)
        else:
            save_file({key: tensor.contiguous() for key, tensor in content.items()}, folder / name)
    return folder


def index(names, file):
    return {"metadata": {}, "weight_map": dict.fromkeys(names, file)}


CONFIG = transformers.LlamaConfig(
    vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=0, num_attention_heads=1
).to_dict()
NEW, OLD = (
    {
        "model.embed_tokens.weight": torch.randn(8, 8),
        "model.norm.weight": torch.randn(8),
        "lm_head.weight": torch.randn(8, 8),
    }
    for _ in range(2)
)
SHARDED = {INDEX: index(NEW, "b.safetensors"), "b.safetensors": NEW}
STALE = {INDEX: index(OLD, "a.safetensors"), "a.safetensors": OLD}
FOLDERS = {
    "stale shards": {"model.safetensors": NEW, **STALE},
    "stale index": {"model.safetensors": NEW, INDEX: STALE[INDEX]},
    "other files": {
        "model.safetensors": NEW,
        "model.fp16.safetensors": OLD,
        "model-00001-of-00002.safetensors": OLD,
        "adapter_model.safetensors": {"lora_A.weight": torch.ones(1)},
        "quantize_config.json": GPTQ | {"rotation": "hadamard"},
    },
    "index": SHARDED | {"consolidated.safetensors": OLD, "pytorch_model.bin": OLD},
    "patched shard": {
        **SHARDED,
        "a.safetensors": OLD | {"unused": torch.ones(1)},
        INDEX: {
            "metadata": {},
            "weight_map": {"unused": "a.safetensors"} | dict.fromkeys(NEW, "b.safetensors"),
        },
    },
    "named file": {
        "config.json": CONFIG | {"transformers_weights": "b.safetensors"},
        "b.safetensors": NEW,
        "model.safetensors": OLD,
    },
    "named index": {
        "config.json": CONFIG | {"transformers_weights": "b.safetensors.index.json"},
        "b.safetensors.index.json": SHARDED[INDEX],
        "b.safetensors": NEW,
        "model.safetensors": OLD,
    },
}


@pytest.mark.parametrize("files", FOLDERS.values(), ids=FOLDERS)
def test_the_files_are_those_that_transformers_reads(files, tmp_path):
    found = formats.load(write(tmp_path, {"config.json": CONFIG} | files))
    found.pop("unused", None)
    expected = transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)
    assert torch.equal(found["lm_head.weight"], NEW["lm_head.weight"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": NEW, "a.safetensors": OLD}, "weights are pytorch_model.bin"),
        ({"a.safetensors": OLD, "b.safetensors": NEW}, "b.safetensors: .* in a.safetensors too"),
        ({INDEX: index(NEW, "../b.safetensors")}, "expected a file inside the folder"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(files, message, tmp_path):
    with pytest.raises(km.Error, match=message):
        formats.load(write(tmp_path, files))


def load(folder, settings, tensors, **options):
    named = {f"layer.{name}": tensor for name, tensor in tensors.items()}
    files = {"config.json": {"quantization_config": settings}, "model.safetensors": named}
    return formats.load(write(folder, files), progress=False, **options)["layer.weight"]


def compressed(**scheme):
    groups = {"g": {"targets": ["Linear"], "weights": INT8, **scheme}}
    config = {"format": "int-quantized", "config_groups": groups}
    return {"quant_method": "compressed-tensors", **config}


def sample(settings):
    """A layer's tensors, and its values."""
    if settings["quant_method"] == "gptq":
        return packers.gptq(16, 64, torch.arange(64) // 32, symmetric=True)
    if settings["quant_method"] == "awq":
        return packers.awq(16, 64, 32)
    codes = torch.randint(-8, 8, (8, 32))
    if settings["quant_method"] == "compressed-tensors":
        return {"weight": codes.char(), "weight_scale": torch.ones(8, 1)}, codes.float()
    scale = torch.full((1, 1), 2.0)
    return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scale}, 2.0 * codes


@pytest.mark.parametrize(
    "settings",
    [
        transformers.GPTQConfig(4, group_size=32, dataset="c4", model_seqlen=8).to_dict(),
        transformers.AwqConfig(4, 32, modules_to_not_convert=["gate"]).to_dict(),
        transformers.FineGrainedFP8Config(weight_block_size=(8, 32)).to_dict(),
        GPTQ | GPTQMODEL | {"method": "gptq", "format": "gptq", "pack_dtype": "int32", "sym": True},
        GPTQ | {"model_file_base_name": "model", "static_groups": True, "use_exllama": True},
        GPTQ | {"provider": "auto-round", "iters": 200, "data_type": "int", "act_bits": 16},
        GPTQ | {"rotation": None, "adapter": {}, "new_option": False},
        GPTQ | {"bits": 8, "dynamic": {r"+:^other$": {}, r"^layer$": {"bits": 4}, "l": {}}},
        GPTQ | {"bits": 8, "dynamic": {"l": {"bits": 4}, r"^layer$": {"bits": 2}}},
        AWQ | {"group_size": 64, "backend": "autoawq", "dynamic": {"lay": {"group_size": 32}}},
        FP8 | {"fmt": "float8_e4m3fn", "ignored_layers": ["lm_head"], "act_per_tensor": False},
        compressed() | {"kv_cache_scheme": INT8, "transform_config": {}, "version": "0.21.0"},
    ],
)
def test_configs_as_quantizers_write_them(settings, tmp_path):
    tensors, values = sample(settings)
    assert torch.equal(load(tmp_path, settings, tensors).dequantize(), values)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {"layer": {"rotation": "random"}}}, "dynamic.layer.rotation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"act_bits": 8}, "act_bits"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"format": "gptq_p"}, "format"),
        (GPTQ | {"version": "GEMM"}, "version"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format = 'gptq_v2'"),
        (GPTQ | {"method": "qqq"}, "method = 'qqq'"),
        (GPTQ | {"load_in_4bit": True}, "load_in_4bit"),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (AWQ | {"checkpoint_format": "gemv"}, "checkpoint_format"),
        (AWQ | {"krot": 8}, "krot"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8 | {"expert_dtype": "fp6"}, "expert_dtype"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt"),
        (FP8 | {"act_per_tensor": True}, "act_per_tensor"),
        ({"quant_method": "mxfp8", "activation_scheme": "static"}, "activation_scheme"),
        ({"quant_method": "mxfp4", "hadamard_group_size": 32}, "hadamard_group_size"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "pre_quant_scale": True}, "pre_quant"),
        (compressed() | {"moe_sparsity_config": {"ratio": 0.5}}, "moe_sparsity_config"),
        (compressed(weights=INT8 | {"dynamic": True}), "weights.dynamic"),
        (compressed(weights=INT8 | {"sub_block_structure": [1, 8]}), "sub_block_structure"),
        (compressed(input_activations=DYNAMIC | {"scale_dtype": "torch.uint8"}), "scale_dtype"),
        (compressed(weights=None, input_activations=DYNAMIC), "g.input_activations"),
    ],
)
def test_a_key_that_changes_the_numbers_is_refused_by_name(settings, key, tmp_path):
    with pytest.raises(km.Error, match=f"quantization_config.*{re.escape(key)}"):
        load(tmp_path, settings, sample(settings)[0])


def test_transforms_are_refused_beside_dense_weights_too(tmp_path):
    settings = {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}
    with pytest.raises(km.UnsupportedError, match="transform_config"):
        load(tmp_path, settings, {"weight": torch.ones(2, 2)})


def test_an_unknown_key_may_be_declared_harmless(tmp_path):
    settings = GPTQ | {"author": "me", "dynamic": {"layer": {"author": "you"}}}
    tensors, values = sample(settings)
    with pytest.raises(km.UnsupportedError, match=r"author: .* ignore_keys=\['author'\]"):
        load(tmp_path, settings, tensors)
    weight = load(tmp_path, settings, tensors, ignore_keys=["author"])
    assert torch.equal(weight.dequantize(), values)
    with pytest.raises(km.ArgumentError, match="ignore_keys: expected a list"):
        load(tmp_path, settings, tensors, ignore_keys="author")


def test_scale_fmt_rounds_the_scales_of_activations(tmp_path):
    weight = load(tmp_path, FP8 | {"scale_fmt": "ue8m0"}, sample(FP8)[0])
    assert "inputs=power_of_two" in repr(weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodels_zero_points_wrap(bits, tmp_path):
    zeros, codes = torch.randint(1 << bits, (2, 32)), torch.randint(1 << bits, (32, 64))
    zeros[0, :4], zeros[1] = torch.tensor([0, 1, 0, (1 << bits) - 1]), 0
    if bits == 3:
        stored = packers.words((zeros - 1) % 8, bits)
    else:
        stored = packers.words(zeros, bits) - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    tensors = {"qweight": packers.words(codes, bits).T, "scales": torch.ones(2, 32).half()}
    expected = (codes - zeros.T.repeat_interleave(32, 1)).float()
    for form, qzeros in ("gptq", stored), ("gptq_v2", packers.words(zeros, bits)):
        settings = GPTQ | GPTQMODEL | {"bits": bits, "sym": False, "checkpoint_format": form}
        weight = load(tmp_path, settings, tensors | {"qzeros": qzeros})
        assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize(
    ("release", "model_bits", "bits", "offsets"),
    [
        ("5.6.12", 3, 3, [0x24924924, 0x92492492 - 2**32, 0x49249249]),
        ("2.2.0", 4, 8, [0x11111111] * 8),
        ("7.1.0", 4, 2, [0x11111111] * 2),
        ("7.3.2", 4, 8, [0x01010101] * 8),
    ],
)
def test_zero_points_as_each_release_of_gptqmodel_saved_them(
    release, model_bits, bits, offsets, tmp_path
):
    settings = GPTQ | {"bits": model_bits, "dynamic": {"layer": {"bits": bits}}}
    settings["meta"] = {"quantizer": [f"gptqmodel:{release}"]}
    for symmetric in False, True:
        tensors, values = packers.gptq(32, 64, torch.arange(64) // 32, bits, True, symmetric)
        tensors["qzeros"] -= torch.tensor(offsets, dtype=torch.int32)
        weight = load(tmp_path, settings | {"sym": symmetric}, tensors)
        assert torch.equal(weight.dequantize(), values)
    converted, values = packers.gptq(32, 64, torch.arange(64) // 32, bits, symmetric=True)
    assert torch.equal(load(tmp_path, settings | {"sym": True}, converted).dequantize(), values)
