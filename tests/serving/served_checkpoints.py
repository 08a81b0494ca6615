"""Writes a tiny model as a quantized checkpoint, and gives the model the values that it holds.

Each writer draws codes for an [n, k] matrix, and returns its tensors and their meaning.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

_GROUP = 64
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(codes, order=range(8)):
    fields = codes.unflatten(-1, (-1, 8))[..., list(order)]
    return (fields << 4 * torch.arange(8)).sum(-1).int()


def _integers(n, k, zeros=None):
    codes = torch.randint(16, (n, k))
    zeros = torch.randint(6, 10, (n, k // _GROUP)) if zeros is None else zeros
    scales = torch.randint(8, 16, (n, k // _GROUP)).half() / 1024
    values = (codes.unflatten(1, (-1, _GROUP)) - zeros[..., None]) * scales.float()[..., None]
    return codes, zeros, scales, values.flatten(1)


def _awq(n, k):
    codes, zeros, scales, values = _integers(n, k)
    qweight, qzeros = (_words(x.T, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def _gptq(n, k):
    codes, zeros, scales, values = _integers(n, k)
    return {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T}, values


def _compressed(n, k):
    codes, _, scales, values = _integers(n, k, zeros=torch.tensor([[8]]))
    shape = torch.tensor([n, k])
    return {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": shape}, values


def _fp8(n, k):
    codes = torch.randn(n, k).to(torch.float8_e4m3fn)
    scales = torch.randint(8, 16, (-(-n // 128), k // 128)) / 256
    spread = scales.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _fp4(n, k, scales):
    codes = torch.randint(16, (n, k))
    values = _E2M1[codes].unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), values.flatten(1)


def _nvfp4(n, k):
    scales, overall = torch.randint(4, 8, (n, k // 16)).float(), 2.0 ** -torch.randint(8, 10, ())
    codes, values = _fp4(n, k, scales * overall)
    stored = scales.to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": stored, "weight_scale_2": overall}, values


def _mxfp4_experts(experts, k, n):
    exponents = torch.randint(120, 123, (experts * n, k // 32))
    codes, values = _fp4(experts * n, k, 2.0 ** (exponents - 127))
    blocks, scales = codes.view(experts, n, -1, 16), exponents.byte().view(experts, n, -1)
    return {"blocks": blocks, "scales": scales}, values.view(experts, n, k).mT


_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP}
METHODS = {
    "awq": (_awq, {"bits": 4, "group_size": _GROUP, "version": "gemm", "zero_point": True}),
    "gptq": (_gptq, {"bits": 4, "group_size": _GROUP, "sym": False, "desc_act": False}),
    "compressed-tensors": (
        _compressed,
        {
            "format": "pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _INT4}},
        },
    ),
    "fp8": (_fp8, {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "modelopt": (_nvfp4, {"quant_algo": "W4A16_NVFP4", "group_size": 16}),
    "mxfp4": (_mxfp4_experts, {}),
}


def write(model, method, folder):
    """Gives the model that the checkpoint stands for."""
    quantize, settings = METHODS[method]
    model.save_pretrained(folder)
    file, stored = folder / "model.safetensors", {}
    dense = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in dense.items():
        if method == "mxfp4":
            is_quantized, stem = name.endswith("_proj"), f"{name}_"
        else:
            is_quantized, stem = name.endswith("proj.weight"), name.removesuffix("weight")
            is_quantized |= name.endswith("with_mqa.weight")
        if is_quantized:
            parts, values = quantize(*tensor.shape)
            stored |= {stem + part: value.contiguous() for part, value in parts.items()}
            tensor.copy_(values)
        else:
            stored[name] = tensor
    save_file(dense, file)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(folder, **eager)
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()  # Not a view of the file.
    save_file(stored, file)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return reference
