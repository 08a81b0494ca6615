"""The values of a config's `quant_method`. Each gives the recipe for a layer."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._checkpoint import blaming
from kernmill.formats._compressed import compressed_tensors
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._integers import from_awq, from_gptq, unpack
from kernmill.formats._recipe import Layer, Recipe, Settings
from kernmill.formats._scaled import from_fp8
from kernmill.runtime.weight import Weight


def _awq(settings: Settings, layer: Layer) -> Recipe:
    older = settings.values.get  # As quant_config.json names them.
    settings.choice("bits", 4, default=older("w_bit"))
    settings.choice("version", "gemm", default=older("format", "gemm"))
    settings.choice("zero_point", True, default=True)
    group = settings.get("q_group_size" if older("q_group_size") else "group_size", int)
    return layer.recipe(from_awq, "qweight", "qzeros", "scales", group=group)


def _gptq(settings: Settings, layer: Layer) -> Recipe:
    for pattern, own in settings.get("dynamic", dict, {}).items():  # GPTQModel's exceptions.
        if not pattern.startswith("-:") and settings.matches(
            pattern.removeprefix("+:"), layer.name
        ):
            exceptions = Settings(f"{settings.name}.dynamic.{pattern}", own)
            settings = Settings(settings.name, settings.values | exceptions.values)
            break
    settings.choice("is_marlin_format", False, default=False)
    older = settings.values.get("format") or "gptq"
    form = settings.choice("checkpoint_format", "gptq", "gptq_v2", default=older)
    has_order = settings.get("desc_act", bool, False) or layer.has("g_idx")
    return layer.recipe(
        _from_symmetric_gptq if settings.get("sym", bool, False) else from_gptq,
        *("qweight", "qzeros", "scales", *["g_idx"] * has_order),
        bits=settings.choice("bits", 2, 3, 4, 8),
        v2=form == "gptq_v2",
        group=settings.get("group_size", int),
    )


def _from_symmetric_gptq(qzeros: Any, bits: int, v2: bool, **others: Any) -> Weight:
    """Its zero points show which form it has. The wrong one would shift every value by a step."""
    weight = from_gptq(qzeros=qzeros, bits=bits, v2=v2, **others)
    if (unpack(qzeros.numpy(), bits)[..., : weight.shape[-2]] == (1 << bits - 1) - v2).all():
        said, found = ("gptq_v2", "gptq") if v2 else ("gptq", "gptq_v2")
        raise ArgumentError(
            f"qzeros: expected zero points of checkpoint_format {said!r}, got those of {found!r}"
        )
    return weight


def _fp8(settings: Settings, layer: Layer) -> Recipe:
    settings.choice("fmt", "e4m3", None)
    scheme = settings.choice("activation_scheme", "dynamic", "static", default="dynamic")
    block = settings.get("weight_block_size", list, None)
    static = ["input_scale=activation_scale" if layer.has("activation_scale") else "input_scale"]
    tensors = "weight", _scale_of(layer), *static * (scheme == "static")
    return layer.recipe(from_fp8, *tensors, act_quant="fp8", block=block)


def _mxfp8(settings: Settings, layer: Layer) -> Recipe:
    settings.choice("weight_block_size", [1, 32], None)
    return layer.recipe(from_mxfp8, "weight", _scale_of(layer), act_quant="mxfp8")


def _scale_of(layer: Layer) -> str:
    return "weight_scale=weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"


def _mxfp4(settings: Settings, layer: Layer) -> Recipe:
    return layer.recipe(from_mxfp4, "weight", "weight_scale")


def _modelopt(settings: Settings, layer: Layer) -> Recipe:
    known = "fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4"
    algorithm = settings.choice("quant_algo", *known)
    if layer.has("pre_quant_scale"):
        raise UnsupportedError("pre_quant_scale: activations that are smoothed are not supported")
    if algorithm == "mxfp8":
        return _mxfp8(settings, layer)
    if algorithm.startswith("fp8"):
        static = ["input_scale"] * (algorithm == "fp8")
        return layer.recipe(from_fp8, "weight", "weight_scale", *static, act_quant="fp8")
    settings.choice("group_size", 16, None)
    static = ["input_scale"] * (algorithm == "nvfp4" and layer.has("input_scale"))
    tensors = "weight", "weight_scale", "weight_scale_2", *static
    return layer.recipe(from_nvfp4, *tensors, act_quant="nvfp4" if static else None)


_SCALES = ("weight_scale", "weight_scale_inv")
# Each method, and the tensors of which a layer has one if it is quantized.
_METHODS: dict[str, tuple[Callable[[Settings, Layer], Recipe], tuple[str, ...]]] = {
    "awq": (_awq, ("qweight", "qzeros")),
    "gptq": (_gptq, ("qweight", "qzeros")),
    "compressed-tensors": (compressed_tensors, ("weight_scale", "weight_packed", "bitmask")),
    "fp8": (_fp8, _SCALES),
    "modelopt": (_modelopt, _SCALES),
    "mxfp4": (_mxfp4, _SCALES),
    "mxfp8": (_mxfp8, _SCALES),
}


def quantized_layers(settings: Settings, stored: Collection[str]) -> Iterator[tuple[str, Recipe]]:
    """Each weight's name and recipe."""
    method = settings.choice("quant_method", *_METHODS)
    recipe_for, marks = _METHODS[method]
    names = dict.fromkeys(stored)
    split = (name.rpartition(".") for name in names)
    layers = dict.fromkeys(layer for layer, _, tensor in split if tensor in marks)
    if not layers and method in ("awq", "gptq"):  # Forms that we lack, like Marlin, rename tensors.
        recipe_for(settings, Layer("", names))
    for layer in layers:
        with blaming(f"{layer}.weight"):
            recipe = recipe_for(settings, Layer(layer, names))
        yield f"{layer}.weight", recipe
    if method == "mxfp4":  # gpt-oss's experts.
        stems = (name[: -len("_blocks")] for name in names if name.endswith(("_blocks", "_scales")))
        for stem in dict.fromkeys(stems):
            tensors = {"weight": f"{stem}_blocks", "weight_scale": f"{stem}_scales"}
            yield stem, Recipe(from_mxfp4, tensors)
