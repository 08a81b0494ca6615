"""The configs of compressed-tensors."""

from typing import Any

import numpy as np
import torch

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._integers import from_compressed_tensors
from kernmill.formats._recipe import Layer, Recipe, Settings
from kernmill.formats._scaled import from_fp8, from_int8, from_sparse
from kernmill.runtime.weight import Weight

_BYTES = ("int-quantized", "float-quantized", "naive-quantized")
_BLOCKS = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32, "mxfp8-quantized": 32}


def compressed_tensors(settings: Settings, layer: Layer) -> Recipe:
    if settings.table("transform_config"):
        raise UnsupportedError(f"{settings.name}.transform_config: transforms are not supported")
    if sparsity := settings.table("sparsity_config"):
        sparsity.choice("format", "dense", "sparse-24-bitmask")
    sparse = ("compressed", "bitmask", "shape") if layer.has("bitmask") else ()
    if sparse and not layer.has("weight_scale"):
        return layer.recipe(_from_bitmask, *sparse)
    scheme = _scheme_of(settings, layer.name)
    scheme.choice("output_activations", None)
    own = scheme if scheme.values.get("format") else settings
    form = own.choice("format", "pack-quantized", *_BYTES, *_BLOCKS)
    weights = Settings(f"{scheme.name}.weights", scheme.values.get("weights"))
    inputs = scheme.table("input_activations")
    if form in _BLOCKS:
        return _block_floats(form, weights, inputs, layer)

    kinds = {"pack": ["int"], "int": ["int"], "float": ["float"]}.get(form.split("-")[0])
    is_float = weights.choice("type", *kinds or ["int", "float"], default="int") == "float"
    strategies = ["tensor", "channel"] + ([] if sparse else ["group"] + ["block"] * is_float)
    strategy = weights.choice("strategy", *strategies)
    group = weights.get("group_size", int) if strategy == "group" else -1
    block = weights.get("block_structure", list) if strategy == "block" else None
    symmetric = weights.choice(
        "symmetric", True, *[False] * (not (is_float or sparse)), default=True
    )
    tensors, options = _inputs(inputs, is_float, block[-1] if block else group)
    tensors += ["weight_scale", *["weight_zero_point"] * (not symmetric)]
    if form == "pack-quantized":
        order = weights.choice(
            "actorder", None, False, True, "group", "dynamic", "weight", "static"
        )
        tensors += ["weight_g_idx"] * (order in (True, "group", "dynamic"))
        bits = weights.choice("num_bits", 2, 3, 4, 5, 6, 8)
        tensors += "weight_packed", "weight_shape"
        return layer.recipe(from_compressed_tensors, *tensors, bits=bits, group=group, **options)
    weights.choice("num_bits", *[8] if is_float else range(2, 9))
    if sparse:
        return layer.recipe(_from_bitmask, *sparse, *tensors, **options)
    if is_float:
        block = [1, group] if group > 0 else block
        return layer.recipe(from_fp8, "weight", *tensors, block=block, **options)
    return layer.recipe(from_int8, "weight", *tensors, group=group, **options)


def _scheme_of(settings: Settings, layer: str) -> Settings:
    """A target that names the layer comes before a pattern, and that before a class."""
    ranked = []
    for name, values in settings.get("config_groups", dict).items():
        scheme = Settings(f"{settings.name}.config_groups.{name}", values)
        for target in map(str, scheme.get("targets", list)):
            matches = target.startswith("re:") and scheme.matches(target[3:], layer)
            # Files do not give a layer's class. Its tensors must fit the scheme all the same.
            suits = target[:1].isupper() and ("Embedding" in target) == ("embed" in layer)
            if any(rank := (target == layer, matches, suits)):
                ranked.append((rank, scheme))
    if not ranked:
        raise ArgumentError(f"it is quantized, but is no target of {settings.name}.config_groups")
    return max(ranked, key=lambda pair: pair[0])[1]


def _inputs(
    inputs: Settings | None, is_float: bool, group: int
) -> tuple[list[str], dict[str, Any]]:
    """The tensors and options for 8-bit activations."""
    if not inputs:
        return [], {}
    inputs.choice("type", "float" if is_float else "int", default="int")
    inputs.choice("num_bits", 8)
    symmetric = inputs.choice("symmetric", True, *[False] * (not is_float), default=True)
    options: dict[str, Any] = {"act_quant": "fp8" if is_float else "int8"}
    if not inputs.choice("dynamic", True, False, default=False):
        inputs.choice("strategy", "tensor")
        return ["input_scale", *["input_zero_point"] * (not symmetric)], options
    strategy = inputs.choice("strategy", "tensor", "token", *["group"] * symmetric)
    if strategy == "group":
        inputs.choice("group_size", group)
    options["input_per_tensor"] = strategy == "tensor"
    return [], options if symmetric else options | {"input_symmetric": False}


def _block_floats(form: str, weights: Settings, inputs: Settings | None, layer: Layer) -> Recipe:
    name, mode = form.split("-")[0], None
    weights.choice("num_bits", int(name[-1]))
    for side in filter(None, (weights, inputs)):
        side.choice("type", "float")
        side.choice("symmetric", True, default=True)
        side.choice("group_size", _BLOCKS[form])
    if inputs:
        bits = inputs.choice("num_bits", *{"nvfp4": [4], "mxfp4": [4, 8], "mxfp8": [8]}[name])
        inputs.choice("dynamic", True, *["local"] * (name == "nvfp4"))
        mode = f"{name[:-1]}{bits}"
    if name == "mxfp8":
        return layer.recipe(from_mxfp8, "weight", "weight_scale", act_quant=mode)
    tensors = ["weight=weight_packed", "weight_scale"]
    if name == "mxfp4":
        return layer.recipe(from_mxfp4, *tensors, act_quant=mode)
    tensors += ["input_global_scale"] * bool(inputs and inputs.values["dynamic"] == "local")
    return layer.recipe(from_nvfp4, *tensors, "weight_global_scale", act_quant=mode)


def _from_bitmask(compressed: Any, bitmask: Any, shape: Any, **options: Any) -> Weight:
    """The kept half of each row, and a bit for each column that says whether it is kept."""
    sizes = shape.flatten().tolist()
    n, k = sizes if len(sizes) == 2 else (0, 0)
    for name, tensor, width in (
        ("compressed", compressed, k // 2),
        ("bitmask", bitmask, -(-k // 8)),
    ):
        if list(tensor.shape) != [n, width]:
            raise ArgumentError(
                f"{name}: expected [{n}, {width}] for {sizes}, got {[*tensor.shape]}"
            )
    kept = np.unpackbits(bitmask.numpy(), axis=1, count=k, bitorder="little").view(bool)
    if (kept.sum(1) != k // 2).any():
        raise ArgumentError("bitmask: expected half of each row's bits to be set")
    bits = compressed.view(torch.int16 if compressed.element_size() == 2 else torch.int8).numpy()
    dense = np.zeros((n, k), bits.dtype)
    dense[kept] = bits.ravel()
    return from_sparse(torch.from_numpy(dense).view(compressed.dtype), **options)
