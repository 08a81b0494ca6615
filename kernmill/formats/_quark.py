"""The configs of AMD's Quark, for FP8 and MXFP4."""

import re
from fnmatch import translate
from typing import Any

from kernmill.errors import UnsupportedError
from kernmill.formats._floats import from_mxfp4
from kernmill.formats._keys import check_keys
from kernmill.formats._recipe import Layer, Patterns, Recipe, Recipes, Settings
from kernmill.formats._scaled import from_fp8

_SPEC_KEYS = (
    *("dtype", "is_dynamic", "qscheme", "ch_axis", "group_size", "block_size", "symmetric"),
    *("round_method", "scale_type", "zero_point_type", "scale_format", "scale_calculation_mode"),
    *("observer_cls", "enable_buffer_reuse", "max_input_numel"),
)
_ONLINE_ROTATIONS = ("r3", "r4", "online_r1_rotation", "online_config")


def quark(config: Settings) -> Recipes:
    if export := config.table("export"):
        export.choice("weight_format", "real_quantized", None)
    for values in config.get("algo_config", list, []):  # The others are folded into the weights.
        algorithm = Settings(f"{config.name}.algo_config", values)
        for key in filter(algorithm.values.get, _ONLINE_ROTATIONS):
            raise UnsupportedError(f"{algorithm.name}.{key}: rotated activations are not supported")
    patterns = Patterns(
        (_regex(pattern), Settings(f"{config.name}.layer_quant_config.{pattern}", values))
        for pattern, values in config.get("layer_quant_config", dict, {}).items()
    )
    by_class = config.table("layer_type_quant_config")
    usual = (by_class and by_class.table("Linear")) or _table(config, "global_quant_config")
    return lambda layer: _recipe(patterns.first_match(layer.name) or usual, layer)


def _regex(pattern: str) -> str:
    return translate(pattern) if set(pattern) & set("*?[") else f"{re.escape(pattern)}$"


def _table(settings: Settings, key: str) -> Settings:
    if isinstance(settings.values.get(key), list):
        raise UnsupportedError(f"{settings.name}.{key}: quantizing in stages is not supported")
    return Settings(f"{settings.name}.{key}", settings.values.get(key))


def _recipe(scheme: Settings, layer: Layer) -> Recipe:
    """`output_tensors` is for the KV cache, whose scales stay tensors of their own."""
    check_keys(scheme, ("weight", "input_tensors", "output_tensors", "target_device"))
    weight = _table(scheme, "weight")
    inputs = _table(scheme, "input_tensors") if scheme.values.get("input_tensors") else None
    for side in filter(None, (weight, inputs)):
        check_keys(side, _SPEC_KEYS)
        side.choice("symmetric", True, None)
    weight.choice("is_dynamic", False, None)
    read = _mxfp4 if weight.choice("dtype", "fp8_e4m3", "fp4") == "fp4" else _fp8
    return read(weight, inputs, layer)


def _fp8(weight: Settings, inputs: Settings | None, layer: Layer) -> Recipe:
    strategy = weight.choice("qscheme", "per_tensor", "per_channel", "per_block")
    if strategy == "per_channel":
        weight.choice("ch_axis", 0, None)
    block = weight.get("block_size", list) if strategy == "per_block" else None
    tensors = ["weight", "weight_scale"]
    options: dict[str, Any] = {"block": block}
    if inputs:
        inputs.choice("dtype", "fp8_e4m3")
        options["act_quant"] = "fp8"
        if not inputs.get("is_dynamic", bool, False):
            inputs.choice("qscheme", "per_tensor")
            return layer.recipe(from_fp8, *tensors, "input_scale", **options)
        inputs.choice("scale_format", "float32", None)
        found = inputs.choice("qscheme", "per_tensor", "per_channel", *["per_group"] * bool(block))
        if block and found == "per_group":
            inputs.choice("group_size", block[-1])
        options["input_per_tensor"] = found == "per_tensor"
        options["input_per_token"] = found == "per_channel" and bool(block)
    return layer.recipe(from_fp8, *tensors, **options)


def _mxfp4(weight: Settings, inputs: Settings | None, layer: Layer) -> Recipe:
    """Activations keep their precision, unless Quark would round them by the OCP's rule."""
    weight.choice("qscheme", "per_group")
    weight.choice("group_size", 32)
    weight.choice("scale_format", "e8m0")
    rule = {"dtype": "fp4", "group_size": 32, "is_dynamic": True, "scale_calculation_mode": "floor"}
    is_ocp = inputs and all(inputs.values.get(key) == value for key, value in rule.items())
    return layer.recipe(from_mxfp4, "weight", "weight_scale", act_quant="mxfp4" if is_ocp else None)
