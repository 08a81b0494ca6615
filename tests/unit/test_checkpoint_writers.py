"""`km.formats.load`, on the tensors and configs of bitsandbytes, AutoRound, Quark and ModelOpt."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kernmill as km
from kernmill._conformance import packers

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
# bitsandbytes 0.51 wrote these layers, and decoded each to "<layer>.decoded".
BITSANDBYTES = Path(__file__).parents[1] / "fixtures" / "bitsandbytes.safetensors"


def load(folder, settings, layers, **config):
    tensors = {f"{layer}{key}": t for layer, own in layers.items() for key, t in own.items()}
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return km.formats.load(folder, progress=False)


def fp8(*shape):
    return torch.randn(shape).to(E4M3)


def mxfp4(n, k):
    """Its bytes, its exponents and its values."""
    codes, exponents = torch.randint(16, (n, k)), torch.randint(120, 130, (n, k // 32))
    values = E2M1[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), exponents.byte(), values


@pytest.mark.parametrize("layer", ["nf4", "nested", "fp4", "wide_blocks", "odd_rows", "int8"])
def test_bitsandbytes(layer, tmp_path):
    settings = transformers.BitsAndBytesConfig(bnb_4bit_use_double_quant=True).to_dict()
    checkpoint = load(tmp_path, settings, {"": load_file(BITSANDBYTES)})
    assert len(checkpoint) == 12
    weight = checkpoint[f"{layer}.weight"]
    values = weight if layer == "odd_rows" else weight.dequantize()
    rtol = 3e-7 * (layer == "int8")  # It multiplies in another order.
    torch.testing.assert_close(values, checkpoint[f"{layer}.decoded"], atol=0, rtol=rtol)


@pytest.mark.parametrize("packing", ["auto_round:auto_gptq", "auto_round"])
def test_auto_round_with_exceptions(packing, tmp_path):
    made = {
        name: packers.gptq(32, 64, torch.arange(64) // 32, bits, v2=packing == "auto_round")
        for name, bits in (("a.q", 4), ("a.k", 8), ("b.mlp.up", 5))
    }
    settings = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    settings |= {"bits": 4, "group_size": 32, "sym": False, "autoround_version": "0.16.1"}
    settings["extra_config"] = {"a.k": {"bits": 8}, ".*mlp.*": {"bits": 5}, "head": {"bits": 16}}
    layers = {f"{name}.": tensors for name, (tensors, _) in made.items()}
    checkpoint = load(tmp_path, settings, layers)
    for name, (_, values) in made.items():
        assert torch.equal(checkpoint[f"{name}.weight"].dequantize(), values)
    with pytest.raises(km.UnsupportedError, match=r"packing_format: .*got 'auto_round:fake'"):
        load(tmp_path, settings | {"packing_format": "auto_round:fake"}, layers)


def test_auto_round_as_awq(tmp_path):
    tensors, values = packers.awq(16, 64, 32)
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4}
    checkpoint = load(tmp_path, settings | {"group_size": 32}, {"l.": tensors})
    assert torch.equal(checkpoint["l.weight"].dequantize(), values)


def test_quark(tmp_path):
    codes, scales, (data, exponents, values) = fp8(8, 32), torch.rand(8), mxfp4(8, 64)
    by_row = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0, "is_dynamic": False}
    blocks = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    rounded = blocks | {"is_dynamic": True, "scale_calculation_mode": "floor"}
    usual = {"weight": by_row, "input_tensors": by_row | {"is_dynamic": True, "ch_axis": 1}}
    settings = {"quant_method": "quark", "global_quant_config": usual, "quant_mode": "eager_mode"}
    settings["layer_quant_config"] = {"*.mlp": {"weight": blocks, "input_tensors": rounded}}
    layers = {
        "a.q.": {"weight": codes, "weight_scale": scales},
        "a.mlp.": {"weight": data, "weight_scale": exponents},
    }
    checkpoint = load(tmp_path, settings, layers)
    assert torch.equal(checkpoint["a.q.weight"].dequantize(), codes.float() * scales[:, None])
    assert torch.equal(checkpoint["a.mlp.weight"].dequantize(), values)
    assert checkpoint.act_quant == {"a.q.weight": "fp8", "a.mlp.weight": "mxfp4"}
    for change, key in (
        ({"algo_config": [{"name": "rotation", "r4": True}]}, "algo_config.r4"),
        ({"export": {"weight_format": "fake_quantized"}}, "weight_format"),
        ({"global_quant_config": {"weight": [by_row, blocks]}}, "weight: quantizing in stages"),
        ({"global_quant_config": usual | {"bias": by_row}}, "bias"),
    ):
        with pytest.raises(km.UnsupportedError, match=key):
            load(tmp_path, settings | change, layers)


def test_modelopts_mixed_precision(tmp_path):
    codes, scales, (data, _, _) = fp8(8, 32), torch.rand(2, 1, 8, 1), mxfp4(8, 32)
    nvfp4 = {"weight": data, "weight_scale": fp8(8, 2), "weight_scale_2": torch.tensor(0.5)}
    layers = {
        "a.": {"weight": codes, "weight_scale": scales},
        "experts.0.up.": nvfp4 | {"input_scale": torch.ones(())},
    }
    listed = {"a": {"quant_algo": "FP8_PB_WO", "group_size": 4}, "experts": {"quant_algo": "NVFP4"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    checkpoint = load(tmp_path, settings | {"quantized_layers": listed}, layers)
    expected = (codes.float().view(2, 4, 8, 4) * scales).view(8, 32)
    assert torch.equal(checkpoint["a.weight"].dequantize(), expected)
    assert checkpoint.act_quant == {"experts.0.up.weight": "nvfp4"}
    with pytest.raises(km.ArgumentError, match=r"a\.weight: .* not in .*quantized_layers"):
        load(tmp_path, settings | {"quantized_layers": {}}, layers)


@pytest.mark.parametrize(("name", "dtype"), [("scale", E8M0), ("weight_scale_inv", torch.uint8)])
def test_deepseek_v4s_exponents_and_fp4_experts(name, dtype, tmp_path):
    codes, (data, exponents, values) = fp8(128, 128), mxfp4(8, 64)
    layers = {
        "wq.": {"weight": codes, name: torch.tensor([[125]]).byte().view(dtype)},
        "w1.": {"weight": data.view(torch.int8), name: exponents.view(dtype)},
        "norm.": {"scale": torch.ones(3), "weight": torch.ones(3)},
    }
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    checkpoint = load(tmp_path, settings, layers, expert_dtype="fp4")
    assert torch.equal(checkpoint["wq.weight"].dequantize(), codes.float() / 4)
    assert torch.equal(checkpoint["w1.weight"].dequantize(), values)
    assert "norm.scale" in checkpoint


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [16, 32, 48])  # With 16 and 32, one matrix is square.
def test_stacked_experts(inner, transposed, tmp_path):
    layers, expected = {}, {}
    for name, n, k in ("e.gate_up_proj", 2 * inner, 32), ("e.down_proj", 32, inner):
        own = {"": fp8(2, n, k), "_scale_inv": torch.rand(2, n // 16, k // 16)}
        expected[name] = own[""].float() * own["_scale_inv"].kron(torch.ones(1, 16, 16))
        layers[name] = {key: each.mT if transposed else each for key, each in own.items()}
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    sizes = {"hidden_size": 32, "moe_intermediate_size": inner}
    checkpoint = load(tmp_path, settings, layers, text_config=sizes)
    assert all(torch.equal(checkpoint[name].dequantize(), expected[name]) for name in expected)
    with pytest.raises(km.ArgumentError, match="does not say which axis is K"):
        load(tmp_path, settings, layers, text_config=sizes | {"hidden_size": 80})
