"""The values of a config's `quant_method`. Each gives the recipe for a layer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats import _bitsandbytes, _stacks
from kernmill.formats._checkpoint import blaming
from kernmill.formats._compressed import compressed_tensors
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._gptq_awq import auto_round, awq, gptq
from kernmill.formats._keys import KEYS, check_keys
from kernmill.formats._quark import quark
from kernmill.formats._recipe import Layer, Listed, Recipe, Recipes, Settings
from kernmill.formats._scaled import from_fp8
from kernmill.runtime.weight import Weight

_SCALES = ("weight_scale", "weight_scale_inv")
_MODELOPT = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "nvfp4", "w4a16_nvfp4"
_BYTES = ("F8_E4M3", "I8", "U8", "F4")


def _check_floats(settings: Settings) -> None:
    settings.choice("fmt", "e4m3", "float8_e4m3fn", None)
    settings.choice("sym", True, None)
    for key in "bits", "act_bits":
        settings.choice(key, 8, None)
    settings.choice("expert_dtype", "fp8", "fp4", None)
    settings.choice("store_dtype", "fp8", None)


def _fp8(settings: Settings, layer: Layer) -> Recipe:
    _check_floats(settings)
    if settings.values.get("expert_dtype") == "fp4" and layer.dtype("weight") != "F8_E4M3":
        return layer.recipe(_from_fp4, "weight", _scale_of(layer))
    scheme = settings.choice("activation_scheme", "dynamic", "static", default="dynamic")
    block = settings.get("weight_block_size", list, None)
    rounds = settings.choice("scale_fmt", "float", "ue8m0", None) == "ue8m0"
    static = ["input_scale=activation_scale" if layer.has("activation_scale") else "input_scale"]
    return layer.recipe(
        _from_fp8_exponents if rounds else from_fp8,
        *("weight", _scale_of(layer), *static * (scheme == "static")),
        act_quant="fp8",
        block=block,
        input_power_of_two=rounds and scheme == "dynamic",
    )


def _from_fp8_exponents(weight_scale: torch.Tensor, **others: Any) -> Weight:
    if weight_scale.dtype == torch.uint8:
        weight_scale = weight_scale.view(torch.float8_e8m0fnu)
    return from_fp8(weight_scale=weight_scale, **others)


def _from_fp4(weight: torch.Tensor, weight_scale: torch.Tensor) -> Weight:
    """DeepSeek V4's experts are MXFP4, in signed bytes."""
    return from_mxfp4(weight.view(torch.uint8) if weight.itemsize == 1 else weight, weight_scale)


def _mxfp8(settings: Settings, layer: Layer) -> Recipe:
    _check_floats(settings)
    settings.choice("activation_scheme", "dynamic", None)
    settings.choice("weight_block_size", [1, 32], None)
    settings.choice("group_size", 32, None)
    return layer.recipe(from_mxfp8, "weight", _scale_of(layer), act_quant="mxfp8")


def _scale_of(layer: Layer) -> str:
    names = filter(layer.has, ("weight_scale_inv", "weight_scale", "scale"))
    return f"weight_scale={next(names, 'weight_scale')}"


def _mxfp4(settings: Settings, layer: Layer) -> Recipe:
    return layer.recipe(from_mxfp4, "weight", "weight_scale")


def _modelopt(settings: Settings, layer: Layer) -> Recipe:
    if settings.choice("quant_algo", "mixed_precision", *_MODELOPT) == "mixed_precision":
        settings = _own_algorithm(settings, layer.name)
    algorithm = settings.choice("quant_algo", *_MODELOPT)
    is_static = algorithm in ("fp8", "nvfp4")
    settings.choice("activation_scheme", "static" if is_static else "dynamic", None)
    if layer.has("pre_quant_scale"):
        raise UnsupportedError("pre_quant_scale: activations that are smoothed are not supported")
    if algorithm == "mxfp8":
        return _mxfp8(settings, layer)
    if algorithm == "fp8_pb_wo":
        block = [settings.get("group_size", int, 128)] * 2
        return layer.recipe(_from_fp8_tiles, "weight", "weight_scale", block=block)
    if algorithm.startswith("fp8"):
        static = ["input_scale"] * is_static
        return layer.recipe(from_fp8, "weight", "weight_scale", *static, act_quant="fp8")
    settings.choice("group_size", 16, None)
    static = ["input_scale"] * (is_static and layer.has("input_scale"))
    tensors = "weight", "weight_scale", "weight_scale_2", *static
    return layer.recipe(from_nvfp4, *tensors, act_quant="nvfp4" if static else None)


def _own_algorithm(settings: Settings, layer: str) -> Settings:
    """A layer's entry in `quantized_layers`, or that of a module around it, as for experts."""
    listed, steps = settings.get("quantized_layers", dict), layer.split(".")
    for name in (".".join(steps[:count]) for count in range(len(steps), 0, -1)):
        if name in listed:
            own = Settings(f"{settings.name}.quantized_layers.{name}", listed[name])
            check_keys(own, ("quant_algo", "group_size"))
            return own
    raise ArgumentError(f"it is quantized, but is not in {settings.name}.quantized_layers")


def _from_fp8_tiles(weight_scale: torch.Tensor, **others: Any) -> Weight:
    """ModelOpt's scales of blocks are [rows, 1, columns, 1]."""
    scales = weight_scale.squeeze((1, 3)) if weight_scale.ndim == 4 else weight_scale
    return from_fp8(weight_scale=scales, **others)


def _uniform(method: Callable[[Settings, Layer], Recipe], settings: Settings) -> Recipes:
    return partial(method, settings)


# Each method, and the tensors of which a layer has one if it is quantized.
_METHODS: dict[str, tuple[Callable[[Settings], Recipes], tuple[str, ...]]] = {
    "awq": (awq, ("qweight", "qzeros")),
    "auto-round": (auto_round, ("qweight", "qzeros")),
    "bitsandbytes": (partial(_uniform, _bitsandbytes.bitsandbytes), _bitsandbytes.MARKS),
    "gptq": (gptq, ("qweight", "qzeros")),
    "compressed-tensors": (compressed_tensors, ("weight_scale", "weight_packed", "bitmask")),
    "fp8": (partial(_uniform, _fp8), (*_SCALES, "scale")),
    "modelopt": (partial(_uniform, _modelopt), _SCALES),
    "mxfp4": (partial(_uniform, _mxfp4), _SCALES),
    "mxfp8": (partial(_uniform, _mxfp8), _SCALES),
    "quark": (quark, _SCALES),
}


def quantized_layers(
    settings: Settings, stored: Mapping[str, Listed], config: dict[str, Any]
) -> Iterator[tuple[str, Recipe]]:
    """Each weight's name and recipe. `config` is the model's."""
    method = settings.choice("quant_method", *_METHODS)
    check_keys(settings, KEYS[method])
    if method == "fp8" and "expert_dtype" in config:  # Where DeepSeek V4 has it.
        settings = Settings(
            settings.name, {"expert_dtype": config["expert_dtype"]} | settings.values
        )
    read, marks = _METHODS[method]
    recipe_for, layers = read(settings), [*_marked(stored, marks)]
    if not layers and method in ("awq", "gptq"):  # Forms that we lack, like Marlin, rename tensors.
        recipe_for(Layer("", stored))
    for layer in layers:
        with blaming(layer.path("weight")):
            recipe = recipe_for(layer)
            recipe = _stacks.oriented(recipe, layer, config) if layer.is_stack else recipe
        yield layer.path("weight"), recipe
    if method == "mxfp4":  # gpt-oss's experts.
        stems = (
            name[: -len("_blocks")] for name in stored if name.endswith(("_blocks", "_scales"))
        )
        for stem in dict.fromkeys(stems):
            tensors = {"weight": f"{stem}_blocks", "weight_scale": f"{stem}_scales"}
            yield stem, Recipe(from_mxfp4, tensors)


def _marked(stored: Mapping[str, Listed], marks: tuple[str, ...]) -> Iterator[Layer]:
    """Norms have a `scale` too, but no weight of bytes."""
    found = {n.removesuffix(f".{m}"): m for n in stored for m in marks if n.endswith(f".{m}")}
    for name, mark in found.items():
        layer = Layer(name, stored)
        if mark != "scale" or layer.dtype("weight") in _BYTES:
            yield layer
    for stack in _stacks.stacks(stored):
        if stack.dtype("weight") in _BYTES and any(map(stack.has, marks)):
            yield stack
