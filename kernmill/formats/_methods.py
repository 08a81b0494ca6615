"""The values of a config's `quant_method`. Each gives the recipe for a layer."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

from kernmill.errors import UnsupportedError
from kernmill.formats._checkpoint import blaming
from kernmill.formats._compressed import compressed_tensors
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._gptq_awq import awq, gptq
from kernmill.formats._keys import KEYS, check_keys
from kernmill.formats._recipe import Layer, Recipe, Recipes, Settings
from kernmill.formats._scaled import from_fp8

_SCALES = ("weight_scale", "weight_scale_inv")


def _check_floats(settings: Settings) -> None:
    settings.choice("fmt", "e4m3", "float8_e4m3fn", None)
    settings.choice("sym", True, None)
    for key in "bits", "act_bits":
        settings.choice(key, 8, None)
    for key in "expert_dtype", "store_dtype":
        settings.choice(key, "fp8", None)


def _fp8(settings: Settings, layer: Layer) -> Recipe:
    _check_floats(settings)
    scheme = settings.choice("activation_scheme", "dynamic", "static", default="dynamic")
    block = settings.get("weight_block_size", list, None)
    rounds = settings.choice("scale_fmt", "float", "ue8m0", None) == "ue8m0"
    static = ["input_scale=activation_scale" if layer.has("activation_scale") else "input_scale"]
    return layer.recipe(
        from_fp8,
        *("weight", _scale_of(layer), *static * (scheme == "static")),
        act_quant="fp8",
        block=block,
        input_power_of_two=rounds and scheme == "dynamic",
    )


def _mxfp8(settings: Settings, layer: Layer) -> Recipe:
    _check_floats(settings)
    settings.choice("activation_scheme", "dynamic", None)
    settings.choice("weight_block_size", [1, 32], None)
    settings.choice("group_size", 32, None)
    return layer.recipe(from_mxfp8, "weight", _scale_of(layer), act_quant="mxfp8")


def _scale_of(layer: Layer) -> str:
    return "weight_scale=weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"


def _mxfp4(settings: Settings, layer: Layer) -> Recipe:
    return layer.recipe(from_mxfp4, "weight", "weight_scale")


def _modelopt(settings: Settings, layer: Layer) -> Recipe:
    known = "fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4"
    algorithm = settings.choice("quant_algo", *known)
    is_static = algorithm in ("fp8", "nvfp4")
    settings.choice("activation_scheme", "static" if is_static else "dynamic", None)
    if layer.has("pre_quant_scale"):
        raise UnsupportedError("pre_quant_scale: activations that are smoothed are not supported")
    if algorithm == "mxfp8":
        return _mxfp8(settings, layer)
    if algorithm.startswith("fp8"):
        static = ["input_scale"] * is_static
        return layer.recipe(from_fp8, "weight", "weight_scale", *static, act_quant="fp8")
    settings.choice("group_size", 16, None)
    static = ["input_scale"] * (is_static and layer.has("input_scale"))
    tensors = "weight", "weight_scale", "weight_scale_2", *static
    return layer.recipe(from_nvfp4, *tensors, act_quant="nvfp4" if static else None)


def _uniform(method: Callable[[Settings, Layer], Recipe], settings: Settings) -> Recipes:
    return partial(method, settings)


# Each method, and the tensors of which a layer has one if it is quantized.
_METHODS: dict[str, tuple[Callable[[Settings], Recipes], tuple[str, ...]]] = {
    "awq": (awq, ("qweight", "qzeros")),
    "gptq": (gptq, ("qweight", "qzeros")),
    "compressed-tensors": (compressed_tensors, ("weight_scale", "weight_packed", "bitmask")),
    "fp8": (partial(_uniform, _fp8), _SCALES),
    "modelopt": (partial(_uniform, _modelopt), _SCALES),
    "mxfp4": (partial(_uniform, _mxfp4), _SCALES),
    "mxfp8": (partial(_uniform, _mxfp8), _SCALES),
}


def quantized_layers(settings: Settings, stored: Collection[str]) -> Iterator[tuple[str, Recipe]]:
    """Each weight's name and recipe."""
    method = settings.choice("quant_method", *_METHODS)
    check_keys(settings, KEYS[method])
    read, marks = _METHODS[method]
    recipe_for, names = read(settings), dict.fromkeys(stored)
    split = (name.rpartition(".") for name in names)
    layers = dict.fromkeys(layer for layer, _, tensor in split if tensor in marks)
    if not layers and method in ("awq", "gptq"):  # Forms that we lack, like Marlin, rename tensors.
        recipe_for(Layer("", names))
    for layer in layers:
        with blaming(f"{layer}.weight"):
            recipe = recipe_for(Layer(layer, names))
        yield f"{layer}.weight", recipe
    if method == "mxfp4":  # gpt-oss's experts.
        stems = (name[: -len("_blocks")] for name in names if name.endswith(("_blocks", "_scales")))
        for stem in dict.fromkeys(stems):
            tensors = {"weight": f"{stem}_blocks", "weight_scale": f"{stem}_scales"}
            yield stem, Recipe(from_mxfp4, tensors)
