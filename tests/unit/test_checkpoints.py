"""`km.formats.load`, on files that other libraries wrote."""

import copy
import json
import tracemalloc

import gguf
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kernmill as km
from kernmill import formats, ops
from kernmill._conformance import packers, reference

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
calibration = pytest.importorskip("compressed_tensors.quantization.utils")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
E4M3 = torch.float8_e4m3fn


@pytest.fixture(scope="module")
def _smollm():
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(MODEL, dtype=torch.float32, num_hidden_layers=3).requires_grad_(False)


@pytest.fixture
def model(_smollm):
    """SmolLM2's first layers."""
    return copy.deepcopy(_smollm)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def assert_same_logits(model, weights, decoded):
    """The model on kernmill's weights, against itself on their makers' values."""
    tokens = torch.tensor([[504, 6376, 314, 4461, 975, 260, 1512, 10513, 1420, 30]])
    unquantized = model(tokens).logits
    for name, module in projections(model).items():
        module.weight.copy_(decoded[name])
    expected = model(tokens).logits
    for name, module in projections(model).items():
        assert isinstance(weights[name], km.Weight)
        assert torch.equal(weights[name].dequantize(), decoded[name]), name
        module.forward = lambda x, weight=weights[name]: ops.linear(x, weight)
    assert reference.error(model(tokens).logits, expected) < 1e-4
    assert 1e-3 < reference.error(expected, unquantized) < 0.5


def save(folder, tensors, settings=None, file="config.json"):
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    if settings:
        config = {"quantization_config": settings} if file == "config.json" else settings
        (folder / file).write_text(json.dumps(config))
    return folder


def compress(model, folder, schemes):
    """Rounds to nearest with compressed-tensors, and saves. Gives the values that it rounded to."""
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    decoded = {}
    for name, module in model.named_modules():
        if not (scheme := getattr(module, "quantization_scheme", None)):
            continue
        args, weight, overall = scheme.weights, module.weight.data, None
        if args.strategy == "tensor_group":
            overall = calibration.generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data = overall
        (n, k), shape = weight.shape, module.weight_scale.shape
        height, width = args.block_structure or (n // shape[0], k // shape[-1])
        padded = torch.nn.functional.pad(weight, (0, -k % width, 0, -n % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        ends = blocks.amin((1, 3)).view(shape), blocks.amax((1, 3)).view(shape)
        scale, zero = calibration.calculate_qparams(*ends, args, overall)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero
        for key, value in (
            ("input_scale", 0.25),
            ("input_zero_point", -3),
            ("input_global_scale", 8),
        ):
            if hasattr(module, key):
                getattr(module, key).data = torch.tensor([value]).to(getattr(module, key).dtype)
        decoded[name] = quantization.fake_quantize(weight, scale, zero, args, global_scale=overall)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    if isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(folder, max_shard_size="4MB")
    else:
        save(folder, model.state_dict())
    compressor.update_config(folder)
    return decoded


def scheme(preset, targets=("Linear",), inputs=None, **weights):
    found = quantization.preset_name_to_scheme(preset, list(targets))
    found.weights = quantization.QuantizationArgs(**found.weights.model_dump() | weights)
    if inputs:
        own = found.input_activations.model_dump() | {"observer": None} | inputs
        found.input_activations = quantization.QuantizationArgs(**own)
    return found


def test_smollm2_from_compressed_tensors(model, tmp_path, capsys):
    schemes = {
        "a": scheme("W4A16_ASYM", [r"re:.*[qo]_proj"], group_size=64),
        "b": scheme("W8A8", ["Linear"]),
        "c": scheme("NVFP4A16", [r"re:.*(gate|up)_proj"]),
        "d": scheme("FP8_BLOCK", [r"re:.*down_proj"]),
    }
    decoded = compress(copy.deepcopy(model), tmp_path, schemes)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    capsys.readouterr()
    checkpoint = formats.load(tmp_path)
    assert "100%" in capsys.readouterr().err
    assert checkpoint.keys() == model.state_dict().keys() - {"lm_head.weight"}
    assert checkpoint.config["hidden_size"] == 576
    assert torch.equal(checkpoint["model.norm.weight"], model.model.norm.weight)
    modes = {name.split(".")[-2]: mode for name, mode in checkpoint.act_quant.items()}
    assert modes == {"k_proj": "int8", "v_proj": "int8", "down_proj": "fp8"}
    assert_same_logits(model, {name: checkpoint[f"{name}.weight"] for name in decoded}, decoded)


def test_smollm2_from_torchao(model, tmp_path):
    """Saved under ModelOpt's names, whose scale multiplies as torchao's does."""
    tensors, decoded = {}, {}
    for name, module in projections(model).items():
        overall = nv.per_tensor_amax_to_scale(module.weight.abs().max())
        made = nv.NVFP4Tensor.to_nvfp4(module.weight.data, per_tensor_scale=overall)
        parts = {"weight": made.qdata, "weight_scale": made.scale, "weight_scale_2": overall}
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        decoded[name] = made.dequantize(torch.float32)
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    checkpoint = formats.load(save(tmp_path, tensors, settings, "hf_quant_config.json"))
    assert_same_logits(model, {name: checkpoint[f"{name}.weight"] for name in decoded}, decoded)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(3)
    writer.add_token_list(["a", "b"])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_smollm2_from_gguf(model, tmp_path):
    names, tensors, decoded = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3), {}, {}
    for name, module in projections(model).items():
        kind = gguf.GGMLQuantizationType["Q8_0" if "attn" in name else "Q4_0"]
        data = gguf.quants.quantize(module.weight.numpy(), kind)
        tensors[names.get_name(name) + ".weight"] = data, kind.name
        decoded[name] = torch.from_numpy(gguf.quants.dequantize(data, kind))
    checkpoint = formats.load(write_gguf(tmp_path / "smollm2.gguf", tensors))
    weights = {name: checkpoint[names.get_name(name) + ".weight"] for name in decoded}
    assert_same_logits(model, weights, decoded)


def test_every_gguf_type_from_a_split_file(tmp_path, capsys):
    made = {name: packers.ggml(name, 2, 5, 256) for name in packers.GGUF_TYPES}
    tensors = {name: (data.numpy(), name) for name, (data, _) in made.items()}
    dense = {
        "F32": torch.randn(7),
        "F16": torch.randn(2, 7).half(),
        "BF16": torch.randn(7).bfloat16(),
    }
    tensors |= {name: (tensor.view(torch.uint8).numpy(), name) for name, tensor in dense.items()}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=6)
    capsys.readouterr()
    checkpoint = formats.load(tmp_path / "m-00001-of-00002.gguf", device="cpu", progress=False)
    assert not capsys.readouterr().err
    assert checkpoint.config["llama.block_count"] == 3
    assert checkpoint.config["tokenizer.ggml.tokens"] == ["a", "b"]
    assert all(torch.equal(checkpoint[name], tensor) for name, tensor in dense.items())
    for name, (_, values) in made.items():
        assert checkpoint[name].layout != "plain"
        assert torch.equal(checkpoint[name].dequantize(), values), name


STATIC = {"strategy": "tensor", "dynamic": False}


@pytest.mark.parametrize(
    ("preset", "changes", "kind", "act_quant"),
    [
        ("W4A16", {}, "int4[40, 256] group=128 scale=f32", None),
        ("W3A16", {"strategy": "channel", "group_size": None}, "int3[40, 256] scale=f32", None),
        ("W8A16", {"symmetric": False}, "group=128 asymmetric scale=f32", None),
        ("W4A8", {}, "int4[40, 256] group=128 scale=f32 inputs=token", "int8"),
        ("W4AFP8", {}, "int4[40, 256] group=128 scale=f32 inputs=token", "fp8"),
        ("W8A8", {"strategy": "tensor", "inputs": STATIC}, "inputs=static", "int8"),
        ("W8A8", {"inputs": {"symmetric": False}}, "inputs=asymmetric", "int8"),
        ("W8A8", {"inputs": STATIC | {"symmetric": False}}, "inputs=static_asymmetric", "int8"),
        ("FP8", {}, "fp8[40, 256] scale=f32 inputs=static", "fp8"),
        ("FP8_DYNAMIC", {}, "fp8[40, 256] scale=f32", "fp8"),
        ("FP8_DYNAMIC", {"inputs": {"strategy": "tensor"}}, "inputs=tensor", "fp8"),
        ("NVFP4", {}, "nvfp4[40, 256] inputs=static", "nvfp4"),
        ("MXFP4", {}, "mxfp4[40, 256]", "mxfp4"),
        ("MXFP4A16", {}, "mxfp4[40, 256]", None),
        ("MXFP8", {}, "mxfp8[40, 256]", "mxfp8"),
    ],
)
def test_schemes_of_compressed_tensors(preset, changes, kind, act_quant, tmp_path):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(256, 40)})
    decoded = compress(model, tmp_path, {"only": scheme(preset, **changes)})
    checkpoint = formats.load(tmp_path)
    assert checkpoint.keys() == {"layer.weight", "layer.bias"}
    weight = checkpoint["layer.weight"]
    assert torch.equal(weight.dequantize(), decoded["layer"])
    assert str(weight._type).endswith(kind)
    assert checkpoint.act_quant.get("layer.weight") == act_quant
    if "static" in kind:
        assert weight._extras()["input_scale"] == (1 / 8 if preset == "NVFP4" else 0.25)


def test_zero_points_beside_a_symmetric_config(tmp_path):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(256, 40)})
    decoded = compress(model, tmp_path, {"only": scheme("W8A8")})
    zeros = torch.zeros(40, 1, dtype=torch.int8)
    tensors = model.state_dict() | {"layer.weight_zero_point": zeros}
    weight = formats.load(save(tmp_path, tensors))["layer.weight"]
    assert torch.equal(weight.dequantize(), decoded["layer"])
    zeros[7] = 1
    with pytest.raises(km.ArgumentError, match=r"layer\.weight_zero_point: expected zeros"):
        formats.load(save(tmp_path, tensors))


def test_a_layer_gets_the_scheme_that_compressed_tensors_gave_it(tmp_path):
    names = "embed_out", "mlp_down", "mlp_up"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(256, 40) for name in names})
    schemes = {
        "a": scheme("FP8_DYNAMIC", ["re:mlp.*"]),
        "b": scheme("FP8", ["re:.*down"]),
        "c": scheme("W8A8"),
    }
    compress(model, tmp_path, schemes)
    file = tmp_path / "config.json"
    config = json.loads(file.read_text())
    groups = config["quantization_config"]["config_groups"]
    for key in sorted(groups, key=lambda key: groups[key]["targets"], reverse=True):
        groups[key] = groups.pop(key)
    file.write_text(json.dumps(config))
    checkpoint = formats.load(tmp_path)
    assert [checkpoint[f"{name}.weight"].format for name in names] == ["int8", "fp8", "fp8"]
    for name in names:
        assert checkpoint[f"{name}.weight"]._type.static_inputs == (name == "mlp_down")


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 3, "group_size": 32, "desc_act": True}
SPARSE = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}


def layer(tensors):
    return {f"layer.{name}": tensor for name, tensor in tensors.items()}


def _other_methods():
    g_idx = torch.randperm(64) // 32
    yield AWQ, "config.json", *packers.awq(16, 80, 32)
    yield {"w_bit": 4, "q_group_size": 32}, "quant_config.json", *packers.awq(16, 64, 32)
    yield GPTQ, "config.json", *packers.gptq(32, 64, g_idx, 3)
    own = GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": {"+:lay.*": {"bits": 8}}}
    yield own, "quantize_config.json", *packers.gptq(32, 64, g_idx, 8, v2=True)
    codes, scales = torch.randn(130, 192).to(E4M3), torch.rand(2, 2)
    values = codes.float() * torch.kron(scales, torch.ones(128, 128))[:130, :192]
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    yield fp8, "config.json", {"weight": codes, "weight_scale_inv": scales}, values
    static = {"weight": codes, "weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(2.0)}
    for own in {"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8"}:
        yield own | {"activation_scheme": "static"}, "config.json", static, codes.float() / 2
    scales, codes = mx.to_mx(torch.randn(8, 64), E4M3, 32)
    values = mx.to_dtype(codes, scales, E4M3, 32, torch.float32)
    tensors = {"weight": codes, "weight_scale": scales.view(8, 2)}
    yield {"quant_method": "mxfp8"}, "config.json", tensors, values
    dense, kept = torch.randn(4, 16).half(), torch.tensor([0, 1, 1, 0, 1, 0, 0, 1] * 8).view(4, 16)
    tensors = {
        "compressed": dense[kept == 1].view(4, 8),
        "bitmask": torch.full((4, 2), 0b10010110, dtype=torch.uint8),
        "shape": torch.tensor([[4], [16]]),
    }
    yield SPARSE, "config.json", tensors, dense.float() * kept


@pytest.mark.parametrize(("settings", "file", "tensors", "values"), list(_other_methods()))
def test_other_methods(settings, file, tensors, values, tmp_path):
    save(tmp_path, layer(tensors), settings, file)
    for path in tmp_path, str(tmp_path / "model.safetensors"):
        [(name, weight)] = formats.load(path).items()
        assert name == "layer.weight" and torch.equal(weight.dequantize(), values)


def test_settings_beside_a_config_that_names_no_method(tmp_path):
    codes = torch.randn(4, 8).to(E4M3)
    tensors = {"weight": codes, "weight_scale": torch.tensor(0.5), "input_scale": torch.ones(1)}
    save(tmp_path, layer(tensors), {"quant_algo": "FP8", "producer": {"name": "modelopt"}})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert torch.equal(formats.load(tmp_path)["layer.weight"].dequantize(), codes.float() / 2)


def _bitmasked(n, k):
    return {
        "compressed": torch.ones(n, k // 2).half(),
        "bitmask": torch.full((n, k // 8), 0b10010110, dtype=torch.uint8),
        "shape": torch.tensor([[n], [k]]),
    }


def test_a_bitmask_is_never_spread_whole(tmp_path):
    tensors = _bitmasked(2048, 4096)
    save(tmp_path, layer(tensors), SPARSE)
    tracemalloc.start()  # It sees NumPy's arrays, and not torch's buffers of the result.
    formats.load(tmp_path, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < tensors["compressed"].nbytes


def test_a_header_is_parsed_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    tensors = {f"experts.{i}.weight": torch.randn(8) for i in range(40)}
    openings = []
    monkeypatch.setattr(
        "kernmill.formats._safetensors.safe_open",
        lambda *args: openings.append(args) or safe_open(*args),
    )
    torch.testing.assert_close(dict(formats.load(save(tmp_path, tensors))), tensors, atol=0, rtol=0)
    assert len(openings) == 1


def test_dense_tensors_are_as_the_library_reads_them(tmp_path):
    names = "float64 bfloat16 int64 int8 uint16 bool float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    data = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {name: data.clone().view(getattr(torch, name)) for name in names.split()}
    save(tmp_path, tensors | {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 4)})
    with torch.device("meta"):
        checkpoint = formats.load(tmp_path)
    for name, expected in load_file(tmp_path / "model.safetensors").items():
        found = checkpoint[name]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert bytes(found.untyped_storage()) == bytes(expected.clone().untyped_storage())


def test_a_vocabulary_takes_little_more_memory_than_its_strings(tmp_path):
    tokens = [f"token{i}" for i in range(5000)] + [b"\xe2\x82"]  # Half of a character.
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_token_list(tokens), writer.add_token_scores([0.5] * len(tokens))
    writer.add_array("nested", [[1, 2], [3]]), writer.add_bool("flag", True)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    formats.load(path, progress=False)  # For its imports.
    tracemalloc.start()
    config = formats.load(path, progress=False).config
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * len(tokens)
    assert config == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": [*tokens[:-1], tokens[-1].decode(errors="surrogateescape")],
        "tokenizer.ggml.scores": [0.5] * len(tokens),
        "nested": [[1, 2], [3]],
        "flag": True,
    }


def test_gpt_oss_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 8, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 8, 2), dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    [(name, weight)] = formats.load(save(tmp_path, tensors, {"quant_method": "mxfp4"})).items()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert name == "experts.down_proj" and torch.equal(weight.dequantize(), expected.cpu())


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"quant_method": "hqq"}, {}, "quantization_config.quant_method: expected .*got 'hqq'"),
        (AWQ | {"version": "gemv"}, {}, "layer.weight: quantization_config.version: .*'gemv'"),
        (AWQ | {"bits": 3}, {}, "layer.weight: quantization_config.bits: expected 4, got 3"),
        (AWQ | {"group_size": None}, {}, "group_size: expected int, got None"),
        (AWQ | {"group_size": 16}, {}, "layer.scales: expected 4 groups of 16 for K = 64, got 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "checkpoint_format: .*got 'marlin'"),
        (GPTQ, {}, "layer.g_idx: expected this tensor for layer.weight, but it is missing"),
        (AWQ, {"qweight": None}, "layer.qweight: expected this tensor"),
        (AWQ, {"qzeros": torch.zeros(2, 3).int()}, r"layer.qzeros: expected shape \[2, 2\]"),
        (AWQ, {"weight_scale": torch.ones(1)}, "layer.weight_scale: .*part of no whole layer"),
        (None, {}, r"layer.q\w+: .*there is no quantization config"),
    ],
)
def test_a_bad_config_or_tensor_is_named(settings, changes, message, tmp_path):
    tensors = {n: t for n, t in (packers.awq(16, 64, 32)[0] | changes).items() if t is not None}
    with pytest.raises(km.Error, match=message):
        formats.load(save(tmp_path, layer(tensors), settings))


def _contradictions():
    g_idx, codes, ones = torch.arange(64) // 32, torch.ones(2, 4, 8).to(E4M3), torch.ones(2, 1, 1)
    gptq = GPTQ | {"bits": 4, "desc_act": False, "sym": True}
    v1, v2 = (packers.gptq(16, 64, g_idx, v2=v2, symmetric=True)[0] for v2 in (False, True))
    words, exponents = v1["qweight"], torch.ones(2, 4, 1, dtype=torch.uint8)
    yield gptq, v2, "layer.qzeros: .* those of 'gptq_v2'"
    yield gptq | {"checkpoint_format": "gptq_v2"}, v1, "layer.qzeros: .* those of 'gptq'"
    yield gptq, v1 | {"g_idx": 0 * v1["g_idx"]}, "layer.g_idx: .* at most 32 columns .* got 64"
    yield gptq, v1 | {"weight": ones}, "layer.weight: .* both quantized and dense"
    yield gptq | {"dynamic": {"layer": 8}}, v1, r"dynamic\.layer: expected a table, got 8"
    yield gptq | {"checkpoint_format": "marlin"}, {"B": words, "s": ones}, "got 'marlin'"
    yield None, {"weight": words, "scales": ones}, "layer.weight: .* no quantization config"
    blocks = {"up_blocks": exponents.repeat(1, 1, 16), "up_scales": exponents}
    yield None, blocks, "layer.up_blocks: .* no quantization config"
    for scale in "up_scale_inv", "up_weight_scale":
        yield {"quant_method": "fp8"}, {"up": codes, scale: ones}, "layer.up: .* no whole layer"
    sparse = _bitmasked(4, 16)
    for name in sparse:
        yield SPARSE, sparse | {name: sparse[name].float()}, f"layer.{name}: expected dtype"
    yield SPARSE, sparse | {"bitmask": sparse["bitmask"] | 1}, "layer.bitmask: expected half"
    yield SPARSE, sparse | {"shape": torch.tensor([4, 32])}, "layer.shape: expected"


@pytest.mark.parametrize(("settings", "tensors", "message"), list(_contradictions()))
def test_tensors_that_contradict_the_config_are_named(settings, tensors, message, tmp_path):
    with pytest.raises(km.Error, match=message):
        formats.load(save(tmp_path, layer(tensors), settings))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.json", '{"text_config": "llama"}'),
        ("hf_quant_config.json", '{"quantization": null}'),
        ("config.json", '{"transformers_weights": "../shard.safetensors"}'),
        ("model.safetensors.index.json", '{"weight_map": {}}'),
        ("model.safetensors.index.json", '{"weight_map": ["a"]}'),
        ("model.safetensors.index.json", '{"weight_map": {"a": null}}'),
    ],
)
def test_json_of_another_shape_is_named(file, text, tmp_path):
    save_file({"a": torch.ones(1).char()}, tmp_path / "shard.safetensors")
    (tmp_path / file).write_text(text)
    with pytest.raises(km.ArgumentError, match=f"{file}.*: expected"):
        formats.load(tmp_path)


def test_parts_that_do_not_make_a_whole_are_named(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(km.ArgumentError, match=r"model-00001-of-00002\.safetensors: .* missing"):
        formats.load(tmp_path)
    tensors = dict.fromkeys("ab", (torch.ones(8).numpy(), "F32"))
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.glob("*.gguf"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(km.ArgumentError, match=f"{second.name}: expected part 2, got part 1"):
        formats.load(first)


def test_a_gguf_header_that_contradicts_itself_is_named(tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", dict.fromkeys(("one", "two"), (torch.ones(16).numpy(), "F32"))
    )
    whole, reader = path.read_bytes(), gguf.GGUFReader(path)
    one, two = (tensor.field.offset + 8 for tensor in reader.tensors)  # Where their names are.
    tokens = whole.index(b"tokens") + len("tokens") + 4
    for at, new, message in (
        (one + 7, b"\x11", "one: its type, shape or offset makes it overlap two"),
        (one + 19, b"\x04", "one: its offset, 4, is no multiple of 32"),
        (two, b"one", "one: it is listed twice"),
        (tokens, b"\0\0\0\0" + b"\x7f" * 8, "damaged .*reaches past"),  # An endless array of bytes.
    ):
        path.write_bytes(whole[:at] + new + whole[at + len(new) :])
        with pytest.raises(km.ArgumentError, match=message):
            formats.load(path)


def test_damaged_files_are_named(tmp_path):
    def fails(path, message):
        with pytest.raises(km.Error, match=message):
            formats.load(path)

    fails(tmp_path / "absent", "path: expected a file or a folder that exists")
    fails(tmp_path, "expected .safetensors files")
    tensors = {"first": torch.ones(64), "second": torch.ones(64)}
    as_gguf = {name: (tensor.numpy(), "F32") for name, tensor in tensors.items()}
    files = save(tmp_path, tensors) / "model.safetensors", write_gguf(tmp_path / "m.gguf", as_gguf)
    for file in files:
        whole = file.read_bytes()
        for length in range(0, len(whole), 13):
            file.write_bytes(whole[:length])
            cut = (
                "second"
                if length >= len(whole) - 256
                else "first"
                if length >= len(whole) - 512
                else ""
            )
            fails(file, f"{file.name}: .*{cut}.*truncated")
        file.write_bytes(whole)
    assert load_file(files[0]).keys() == formats.load(tmp_path).keys()

    files[0].unlink()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"third": "other.safetensors"}}))
    fails(tmp_path, "third: expected it in other.safetensors, which is missing")
    index.write_text('{"weight_map": {')
    fails(tmp_path, "index.json: it is truncated or is not JSON")


def test_one_odd_tensor_blocks_no_file(tmp_path):
    tensors = {
        "odd": (torch.zeros(2, 292, dtype=torch.uint8).numpy(), "Q8_K"),
        "ids": (torch.arange(4).int().numpy(), "I32"),
    }
    with pytest.warns(UserWarning, match="odd is left out"):
        checkpoint = formats.load(write_gguf(tmp_path / "m.gguf", tensors))
    assert checkpoint.keys() == {"ids"} and checkpoint["ids"].tolist() == [0, 1, 2, 3]
    with pytest.raises(km.UnsupportedError, match=r"odd: .* no decoder for the GGUF type 'Q8_K'"):
        checkpoint["odd"]


def test_nvfp4_in_gguf_takes_the_scale_beside_it(tmp_path):
    (data, values), scales = packers.ggml("NVFP4", 2, 4, 64), torch.tensor([0.5, 4])
    tensors = {"up.scale": (scales.numpy(), "F32"), "up.weight": (data.numpy(), "NVFP4")}
    [weight] = formats.load(write_gguf(tmp_path / "m.gguf", tensors)).values()
    assert torch.equal(weight.dequantize(), values * scales[:, None, None])
