"""The configs of GPTQ and AWQ, as AutoGPTQ, AutoAWQ, GPTQModel and AutoRound write them."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._integers import from_awq, from_gptq, ones, unpack
from kernmill.formats._keys import KEYS, check_keys
from kernmill.formats._recipe import Layer, Patterns, Recipe, Recipes, Settings
from kernmill.runtime.weight import Weight

_EARLY_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(
        ("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq"
    ),
    **dict.fromkeys(("auto_round", "auto_round:exllamav2", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


def awq(config: Settings) -> Recipes:
    settings_of = _by_layer(config)

    def recipe(layer: Layer) -> Recipe:
        settings = settings_of(layer)
        _bits(settings, 4)
        settings.choice(settings.spelling("version", "format", "checkpoint_format"), "gemm", None)
        settings.choice("zero_point", True, default=True)
        return layer.recipe(from_awq, "qweight", "qzeros", "scales", group=_group(settings))

    return recipe


def gptq(config: Settings) -> Recipes:
    settings_of, release = _by_layer(config), _gptqmodel_release(config)

    def recipe(layer: Layer) -> Recipe:
        settings = settings_of(layer)
        form = settings.spelling("checkpoint_format", "format", "version")
        v2 = settings.choice(form, "gptq", "gptq_v2", None) == "gptq_v2"
        bits = _bits(settings, 2, 3, 4, 8)
        build: Callable[..., Weight] = partial(from_gptq, wrap=release is not None)
        if release and not v2 and (offsets := _early_offsets(release, config, bits)):
            build = partial(_from_early_gptqmodel, offsets)
        if settings.get("sym", bool, False):
            build = partial(_symmetric, build)
        has_order = settings.get("desc_act", bool, False) or layer.has("g_idx")
        tensors = "qweight", "qzeros", "scales", *["g_idx"] * has_order
        return layer.recipe(build, *tensors, bits=bits, v2=v2, group=_group(settings))

    return recipe


def auto_round(config: Settings) -> Recipes:
    """It writes GPTQ's tensors or AWQ's. `extra_config` has exceptions, by name or by pattern."""
    exceptions = {
        key: Settings(f"{config.name}.extra_config.{key}", values)
        for key, values in config.get("extra_config", dict, {}).items()
    }
    for own in exceptions.values():
        check_keys(own, KEYS["auto-round"])
    is_name = re.compile(r"[\w.]+").fullmatch
    patterns = Patterns((f".*?(?:{k})", own) for k, own in exceptions.items() if not is_name(k))
    key = "packing_format" if "packing_format" in config.values else "backend"
    packing = config.choice(key, *_AUTO_ROUND_PACKINGS, default="auto_round:auto_gptq")

    def recipe(layer: Layer) -> Recipe:
        settings = config.updated(exceptions.get(layer.name) or patterns.first_match(layer.name))
        settings.choice("data_type", "int", "int_sym", "int_asym", None)
        settings.choice("act_bits", 16, 32, None)
        tensors, group = ["qweight", "qzeros", "scales"], _group(settings)
        if (form := _AUTO_ROUND_PACKINGS[packing]) == "awq":
            _bits(settings, 4)
            return layer.recipe(from_awq, *tensors, group=group)
        build = partial(_symmetric, from_gptq) if settings.get("sym", bool, False) else from_gptq
        tensors += ["g_idx"] * layer.has("g_idx")
        bits = _bits(settings, 2, 3, 4, 5, 6, 8)
        return layer.recipe(build, *tensors, bits=bits, v2=form == "gptq_v2", group=group)

    return recipe


def _by_layer(config: Settings) -> Callable[[Layer], Settings]:
    """GPTQModel's `dynamic` has exceptions for some layers."""
    exceptions = []
    for pattern, values in config.get("dynamic", dict, {}).items():
        if not pattern.startswith("-:"):  # Those layers are dense.
            own = Settings(f"{config.name}.dynamic.{pattern}", values)
            check_keys(own, KEYS["gptq"])
            exceptions.append((pattern.removeprefix("+:"), own))
    patterns = Patterns(exceptions)

    def settings_of(layer: Layer) -> Settings:
        settings = config.updated(patterns.first_match(layer.name))
        settings.spelling("quant_method", "method")
        settings.choice("pack_dtype", "int32", None)
        settings.choice("is_marlin_format", False, default=False)
        settings.choice("act_bits", 16, 32, None)
        if str(backend := settings.values.get("backend")).lower() == "llm-awq":
            raise UnsupportedError(f"{settings.name}.backend: {backend!r} packs in another order")
        return settings

    return settings_of


def _bits(settings: Settings, *known: int) -> Any:
    return settings.choice(settings.spelling("bits", "w_bit"), *known)


def _group(settings: Settings) -> Any:
    return settings.get(settings.spelling("group_size", "q_group_size"), int)


def _symmetric(
    build: Callable[..., Weight], qzeros: Any, bits: int, v2: bool, **others: Any
) -> Weight:
    """Its zero points show which form it has. The wrong one would shift every value by a step."""
    weight = build(qzeros=qzeros, bits=bits, v2=v2, **others)
    if (unpack(qzeros.numpy(), bits)[..., : weight.shape[-2]] == (1 << bits - 1) - v2).all():
        said, found = ("gptq_v2", "gptq") if v2 else ("gptq", "gptq_v2")
        raise ArgumentError(
            f"qzeros: expected zero points of checkpoint_format {said!r}, got those of {found!r}"
        )
    return weight


def _gptqmodel_release(config: Settings) -> tuple[int, ...] | None:
    """None if another quantizer wrote the checkpoint. Empty if it does not say which release."""
    quantizers = str(meta.values.get("quantizer")) if (meta := config.table("meta")) else ""
    found = re.search(r"gptqmodel:?([\d.]*)", quantizers, re.IGNORECASE)
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else None


def _early_offsets(release: tuple[int, ...], config: Settings, bits: int) -> tuple[int, ...]:
    """What a release took from successive words of zero points, if not 1 from each field."""
    assumed = _bits(config, 2, 3, 4, 8) if release < (7, 3, 2) else bits  # Whatever `dynamic` says.
    if assumed == 3 and release < (6, 1):
        return _EARLY_3_BIT_OFFSETS
    if assumed == bits:
        return ()
    if assumed == 3:
        raise UnsupportedError(
            f"{config.name}.dynamic: this release of GPTQModel saved the zero points of {bits}-bit"
            " layers as if they had 3 bits"
        )
    return (ones(assumed),)


def _from_early_gptqmodel(offsets: tuple[int, ...], qzeros: Any, **others: Any) -> Weight:
    """Zero points that are all in the middle as they stand were converted since."""
    weight = from_gptq(qzeros=qzeros, wrap=True, **others)
    if weight.symmetric:
        return weight
    added = np.resize(np.array(offsets, np.uint32).view(np.int32), qzeros.shape[-1])
    return from_gptq(qzeros=qzeros.numpy() + added, **others | {"v2": True})
