"""The configs of compressed-tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._floats import from_mxfp4, from_mxfp8, from_nvfp4
from kernmill.formats._integers import from_compressed_tensors
from kernmill.formats._keys import check_keys
from kernmill.formats._raw import Raw
from kernmill.formats._recipe import Layer, Patterns, Recipe, Recipes, Settings
from kernmill.formats._scaled import SPARSE_DTYPES, from_fp8, from_int8, sparse_weight
from kernmill.runtime.weight import Weight

_TYPES = {
    "pack-quantized": ["int"],
    "int-quantized": ["int"],
    "float-quantized": ["float"],
    "naive-quantized": ["int", "float"],
}
_ACT_ORDER = (True, "group", "dynamic")
_SPARSE = ("compressed", "bitmask", "shape")
_BLOCKS = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32, "mxfp8-quantized": 32}
_SIDES = ("weights", "input_activations", "output_activations")
_SIDE_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


def compressed_tensors(settings: Settings) -> Recipes:
    if sparsity := settings.table("sparsity_config"):
        sparsity.choice("format", "dense", "sparse-24-bitmask")
    return partial(_recipe, settings, _Schemes(settings))


class _Schemes:
    """The config's groups that quantize weights."""

    def __init__(self, settings: Settings) -> None:
        self._name = f"{settings.name}.config_groups"
        self._named: dict[str, Settings] = {}
        for name, values in settings.get("config_groups", dict, {}).items():
            scheme = Settings(f"{self._name}.{name}", values)
            _check_scheme(scheme, targets := [str(t) for t in scheme.get("targets", list)])
            if scheme.table("weights"):
                self._named |= dict.fromkeys(targets, scheme)
        patterns = sorted(target for target in self._named if target.startswith("re:"))
        self._patterns = Patterns((target[3:], self._named[target]) for target in patterns)
        self._classes = [t for t in self._named if t[:1].isupper() and "." not in t]

    def of(self, layer: str) -> Settings:
        """By the library's rule: the layer's name, the alphabetically first pattern, a class."""
        if scheme := self._named.get(layer) or self._patterns.first_match(layer):
            return scheme
        if not self._classes:
            raise ArgumentError(f"it is quantized, but is no target of {self._name}")
        # Files do not give a layer's class. Its tensors must fit the scheme all the same.
        likeliest = min(
            self._classes, key=lambda t: (("Embedding" in t) != ("embed" in layer), t != "Linear")
        )
        return self._named[likeliest]


def _check_scheme(scheme: Settings, targets: list[str]) -> None:
    check_keys(scheme, ("targets", "format", *_SIDES))
    sides = [side for key in _SIDES if (side := scheme.table(key))]
    for side in sides:
        check_keys(side, _SIDE_KEYS)
    # Attention's scales stay tensors of their own.
    is_attention = all(target.rstrip("$").endswith(("Attention", "attn")) for target in targets)
    if sides and not scheme.table("weights") and not is_attention:
        raise UnsupportedError(f"{sides[0].name}: expected None, since its weights are dense")


def _recipe(settings: Settings, schemes: _Schemes, layer: Layer) -> Recipe:
    if layer.has("bitmask") and not layer.has("weight_scale"):
        return layer.recipe(_from_bitmask, *_SPARSE)
    scheme = schemes.of(layer.name)
    scheme.choice("output_activations", None)
    own = scheme if scheme.values.get("format") else settings
    form = own.choice("format", *_TYPES, *_BLOCKS)
    weights = Settings(f"{scheme.name}.weights", scheme.values.get("weights"))
    weights.choice("dynamic", False, None)
    read = _block_floats if form in _BLOCKS else _scaled
    recipe = read(form, weights, scheme.table("input_activations"), layer)
    if "weight_zero_point" in recipe.tensors or not layer.has("weight_zero_point"):
        return recipe
    # Early releases saved the zero points of symmetric weights too.
    tensors = recipe.tensors | {"weight_zero_point": f"{layer.name}.weight_zero_point"}
    return recipe._replace(build=partial(_symmetric, recipe.build), tensors=tensors)


def _symmetric(build: Callable[..., Weight], weight_zero_point: Any, **tensors: Any) -> Weight:
    if weight_zero_point.float().any():
        raise ArgumentError("weight_zero_point: expected zeros, since the config says symmetric")
    return build(**tensors)


def _scaled(form: str, weights: Settings, inputs: Settings | None, layer: Layer) -> Recipe:
    is_float = weights.choice("type", *_TYPES[form], default="int") == "float"
    is_sparse = layer.has("bitmask")
    finer = [] if is_sparse else ["group", "block"] if is_float else ["group"]
    strategy = weights.choice("strategy", "tensor", "channel", *finer)
    group = weights.get("group_size", int) if strategy == "group" else -1
    block = weights.get("block_structure", list) if strategy == "block" else None
    types = ["float"] if is_float else ["int"]
    types += ["float"] * (not is_sparse and weights.values.get("num_bits") in range(7))
    tensors, options = _inputs(inputs, types, block[-1] if block else group)
    tensors.append("weight_scale")
    if not _is_symmetric(weights, must_be=is_float or is_sparse):
        tensors.append("weight_zero_point")
    if form == "pack-quantized":
        order = weights.choice("actorder", None, False, "weight", "static", *_ACT_ORDER)
        tensors += ["weight_packed", "weight_shape"]
        tensors += ["weight_g_idx"] * (order in _ACT_ORDER or layer.has("weight_g_idx"))
        bits = weights.choice("num_bits", 2, 3, 4, 5, 6, 8)
        return layer.recipe(from_compressed_tensors, *tensors, bits=bits, group=group, **options)
    bits = weights.choice("num_bits", *[8] if is_float else range(2, 9))
    if is_sparse:
        return layer.recipe(_from_bitmask, *_SPARSE, *tensors, **options)
    if is_float:
        block = [1, group] if group > 0 else block
        return layer.recipe(from_fp8, "weight", *tensors, block=block, **options)
    bits += bits == 7
    return layer.recipe(from_int8, "weight", *tensors, bits=bits, group=group, **options)


def _is_symmetric(side: Settings, must_be: bool) -> bool:
    return side.choice("symmetric", *[True] if must_be else [True, False], default=True)


def _check_scale_dtype(inputs: Settings, *dtypes: str) -> None:
    """A scale that is found at each call is rounded to it."""
    inputs.choice("scale_dtype", None, *(f"torch.{dtype}" for dtype in dtypes), *dtypes)


def _inputs(
    inputs: Settings | None, types: list[str], group: int
) -> tuple[list[str], dict[str, Any]]:
    """The tensors and options for 8-bit activations."""
    if not inputs:
        return [], {}
    is_float = inputs.choice("type", *types, default="int") == "float"
    inputs.choice("num_bits", 8)
    symmetric = _is_symmetric(inputs, must_be=is_float)
    options: dict[str, Any] = {"act_quant": "fp8" if is_float else "int8"}
    if not inputs.choice("dynamic", True, False, default=False):
        inputs.choice("strategy", "tensor")
        return ["input_scale", *["input_zero_point"] * (not symmetric)], options
    _check_scale_dtype(inputs, "float32", "float16", "bfloat16")
    strategy = inputs.choice("strategy", "tensor", "token", *["group"] * symmetric)
    if strategy == "group":
        inputs.choice("group_size", group)
    options["input_per_tensor"] = strategy == "tensor"
    options["input_per_token"] = strategy == "token" and group > 0
    return [], options if symmetric else options | {"input_symmetric": False}


def _block_floats(form: str, weights: Settings, inputs: Settings | None, layer: Layer) -> Recipe:
    name, mode = form.split("-")[0], None
    weights.choice("num_bits", int(name[-1]))
    for side in filter(None, (weights, inputs)):
        side.choice("type", "float")
        _is_symmetric(side, must_be=True)
        side.choice("group_size", _BLOCKS[form])
    if inputs:
        bits = inputs.choice("num_bits", *{"nvfp4": [4], "mxfp4": [4, 8], "mxfp8": [8]}[name])
        inputs.choice("dynamic", True, *["local"] * (name == "nvfp4"))
        _check_scale_dtype(inputs, "float8_e4m3fn" if name == "nvfp4" else "uint8")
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
    raw = Raw("compressed", compressed, *SPARSE_DTYPES)
    k, sizes = 2 * raw.columns, raw.host("shape", shape, ("i32", "i64")).ravel().tolist()
    if sizes != (due := [*raw.leading, raw.rows, k]):
        raise ArgumentError(f"shape: expected {due}, to suit compressed, got {sizes}")
    masks = raw.array("bitmask", bitmask, ("u8",), raw.rows, -(-k // 8))

    def dense(expert: int, rows: slice) -> Any:
        kept = np.unpackbits(masks[expert, rows], axis=1, count=k, bitorder="little").view(bool)
        if (kept.sum(1) != raw.columns).any():
            raise ArgumentError("bitmask: expected half of each row's bits to be set")
        values = np.zeros(kept.shape, raw.first.dtype)
        values[kept] = raw.first[expert, rows].ravel()
        return values

    return sparse_weight(raw, k, dense, **options)
