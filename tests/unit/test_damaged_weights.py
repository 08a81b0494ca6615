"""Damaged checkpoints and arguments of `km.formats`: the same values, or a km.Error that says why.

Nothing here compiles. `--seed` and `--draws` choose the damage.
"""

import json
import math
import random
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch.utils._pytree import tree_flatten, tree_unflatten

import kernmill as km
from kernmill import formats
from kernmill._conformance import packers

E4M3, U8 = torch.float8_e4m3fn, torch.uint8
JUNK = [None, "text", "", True, 0, -7, 3, 1.5, 2**70, math.nan, [], [0, 0], [[1], 2], {}, {"a": 1}]
TRIES = 25  # For each draw.


def _exponents(*shape):
    return torch.randint(120, 130, shape, dtype=U8)


def _compressed(form, inputs=None, **weights):
    scheme = {"targets": ["re:l.*", "Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": scheme}}


def layers():
    """A config, a layer's tensors, and the function and options that also take those."""
    fp8, pairs, half = torch.randn(8, 64).to(E4M3), _exponents(8, 32), torch.tensor(0.5)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    yield awq, packers.awq(16, 64, 32)[0], formats.from_awq, {"group": 32}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    tensors = packers.gptq(16, 64, torch.randperm(64) // 32)[0]
    yield gptq | {"dynamic": {"-:x": {}}}, tensors, formats.from_gptq, {"bits": 4, "v2": False}
    config = {"quant_method": "fp8", "weight_block_size": [4, 32], "activation_scheme": "static"}
    tensors = {"weight": fp8, "weight_scale": torch.rand(2, 2), "input_scale": half}
    yield config, tensors, formats.from_fp8, {"block": (4, 32)}
    tensors = {"weight": pairs, "weight_scale": _exponents(8, 2)}
    yield {"quant_method": "mxfp4"}, tensors, formats.from_mxfp4, {}
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    yield config, tensors | {"weight": fp8}, formats.from_mxfp8, {}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    tensors = {"weight": pairs, "weight_scale": fp8[:, :4].clone(), "weight_scale_2": half}
    yield config, tensors, formats.from_nvfp4, {}
    grouped = {"type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
    tensors = {"weight_packed": pairs.view(torch.int32), "weight_shape": torch.tensor([8, 64])}
    tensors |= {"weight_scale": torch.rand(8, 2), "weight_zero_point": _exponents(1, 2).int()}
    config = _compressed("pack-quantized", num_bits=4, actorder="weight", **grouped)
    yield config, tensors, formats.from_compressed_tensors, {"bits": 4, "group": 32}
    inputs = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
    tensors = {"weight": pairs.char(), "weight_scale": torch.rand(8, 1)}
    config = _compressed("int-quantized", inputs, num_bits=8, type="int", strategy="channel")
    yield config, tensors, formats.from_int8, {"input_symmetric": True, "input_per_tensor": False}


def damaged_json(value, rng):
    """With one value or table replaced."""
    depth = rng.random()
    leaves, tree = tree_flatten(value, lambda node: node is not value and rng.random() < depth / 3)
    leaves[rng.randrange(len(leaves))] = rng.choice(JUNK)
    return json.dumps(tree_unflatten(leaves, tree)).encode()


def damaged_bytes(data, header, rng):
    """Cut short, or with a byte or a word of the header changed."""
    at, size = rng.randrange(header), rng.choice([1, 1, 4, 8])
    new = rng.choice([b"\0" * size, b"\xff" * size, rng.randbytes(size), bytes([data[at] ^ 1])])
    return (
        data[: rng.randrange(len(data))]
        if rng.random() < 0.1
        else data[:at] + new + data[at + len(new) :]
    )


def loaded(path):
    """None if it is refused."""
    try:
        return formats.load(path, progress=False)
    except km.Error as why:
        assert re.match(rf"{re.escape(str(path))}: \S", str(why))
        return None


def test_a_damaged_config_or_safetensors_file(draw, tmp_path):
    rng, samples = random.Random(draw), list(layers())
    for _ in range(TRIES):
        settings, tensors, function, options = rng.choice(samples)
        config, data = (
            {"quantization_config": settings},
            save({f"l.{k}": v for k, v in tensors.items()}),
        )
        text, end = json.dumps(config).encode(), 8 + int.from_bytes(data[:8], "little")
        match rng.randrange(5):
            case 0 | 1:
                text = damaged_json(config, rng)
            case 2:
                text = damaged_bytes(text, len(text), rng)
            case 3:
                header = damaged_json(json.loads(data[8:end]), rng)
                data = len(header).to_bytes(8, "little") + header + data[end:]
            case 4:
                data = damaged_bytes(data, end, rng)
        (tmp_path / "config.json").write_bytes(text)
        (tmp_path / "model.safetensors").write_bytes(data)
        if (checkpoint := loaded(tmp_path)) is not None:
            expected = function(**tensors, **options).dequantize()
            assert torch.equal(checkpoint["l.weight"].dequantize(), expected), (text, data[:end])


@pytest.mark.filterwarnings("ignore:.* is left out")
def test_a_damaged_gguf_file(draw, tmp_path):
    """GGUF has no checksum, so a header that still makes sense is read as its own library does."""
    rng, writer = random.Random(draw), gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_token_list(["a", "b"]), writer.add_token_scores([0.5, 1.5])
    writer.add_uint16("split.count", 1), writer.add_custom_alignment(32)
    for name in "Q4_0", "Q8_0":
        writer.add_tensor(
            name, packers.ggml(name, 2, 64)[0].numpy(), raw_dtype=gguf.GGMLQuantizationType[name]
        )
    writer.add_tensor("norm", np.ones(8, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    data, header = path.read_bytes(), int(gguf.GGUFReader(path).data_offset)
    for _ in range(TRIES):
        path.write_bytes(damaged_bytes(data, header, rng))
        if (checkpoint := loaded(path)) is None or checkpoint.unread:
            continue
        tensors = gguf.GGUFReader(path).tensors
        assert list(checkpoint) == [tensor.name for tensor in tensors]
        for value, tensor in zip(checkpoint.values(), tensors, strict=True):
            actual = value.dequantize() if isinstance(value, km.Weight) else value.float()
            np.testing.assert_array_equal(actual, gguf.dequantize(tensor.data, tensor.tensor_type))


def _with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


ALIKE = [
    _with_gaps,
    lambda t: torch.nn.Parameter(t, t.is_floating_point()),
    lambda t: t.t().contiguous().t(),
]
SPOILT = [
    lambda t: t[None, None],
    lambda t: t.flatten()[:0],
    lambda t: t.flatten()[1:],
    lambda t: t.flatten().repeat(3),
    lambda t: t.double(),
    lambda t: t.float().to_sparse(),
    lambda t: t.tolist(),
    lambda t: "text",
    lambda t: [[1], 2],
]


def test_a_bad_argument(draw):
    rng, samples = random.Random(draw), [(f, t | o) for _, t, f, o in layers()]
    samples.append(
        (
            formats.from_gguf,
            {"data": packers.ggml("Q4_0", 2, 64)[0], "type": "Q4_0", "shape": (2, 64)},
        )
    )
    samples.append(
        (
            formats.from_sparse,
            {"weight": packers.two_of_four(8, 16, E4M3), "weight_scale": torch.rand(8)},
        )
    )
    for _ in range(4 * TRIES):
        function, args = rng.choice(samples)
        name, value = rng.choice(list(args.items()))
        change = rng.choice(ALIKE + SPOILT) if isinstance(value, torch.Tensor) else None
        odd = change(value) if change else rng.choice([j for j in JUNK if type(j) is not bool])
        try:
            weight = function(**args | {name: odd})
        except km.Error as why:
            assert change not in ALIKE and str(why).partition(": ")[0] in args
        else:
            is_absent = name.endswith("g_idx") and not len(odd)  # As the engines spell None.
            expected = function(**args | {name: None} if is_absent else args)
            assert torch.equal(weight.dequantize(), expected.dequantize()), (name, odd)
