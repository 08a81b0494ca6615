"""safetensors files, and the quantized layers in them."""

import json
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats import _folder
from kernmill.formats._checkpoint import Item, blaming, check_end, read_bytes
from kernmill.formats._methods import quantized_layers
from kernmill.formats._recipe import Recipe

_NEVER_ALONE = (
    *("qweight", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv"),
    *("weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_scale_2", "bitmask"),
)
_DENSE = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TORCH_NAMES = {
    **_DENSE,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _Stored(NamedTuple):
    name: str
    file: Path
    start: int
    size: int
    dtype: str
    shape: list[int]

    def read(self) -> torch.Tensor:
        """The library would parse the whole header again, or else keep the file's pages mapped."""
        with blaming(self.name):
            if (dtype := getattr(torch, _TORCH_NAMES.get(self.dtype, ""), None)) is None:
                raise UnsupportedError(f"torch has no dtype for {self.dtype}")
            shape = [*self.shape[:-1], self.shape[-1] // 2] if self.dtype == "F4" else self.shape
            return read_bytes(self.file, self.start, self.size).view(dtype).reshape(shape)


def contents(path: Path, ignore_keys: Collection[str]) -> tuple[dict[str, Any], list[Item]]:
    folder = path if path.is_dir() else path.parent
    config = _folder.read_json(folder / "config.json")
    stored = _listing(_folder.shards(path, config) if path.is_dir() else _folder.Shards([path], {}))
    has_codes = any(each.dtype not in _DENSE for each in stored.values())
    items, settings = [], _folder.quantization_config(folder, config, has_codes)
    layers = (
        quantized_layers(settings.without(ignore_keys), dict(stored), config) if settings else ()
    )
    for name, recipe in layers:
        if missing := [part for part in recipe.tensors.values() if part not in stored]:
            raise ArgumentError(f"{missing[0]}: expected this tensor for {name}, but it is missing")
        parts = {key: stored.pop(part) for key, part in recipe.tensors.items()}
        size = sum(part.size for part in parts.values())
        items.append(Item(name, size, partial(_weight, name, recipe, parts)))
    quantized = {item.name for item in items}
    for name, each in stored.items():
        if name in quantized:
            raise ArgumentError(f"{name}: the checkpoint has it both quantized and dense")
        if _is_quantized(name, stored):
            why = "it is part of no whole layer" if settings else "there is no quantization config"
            raise ArgumentError(f"{name}: it belongs to a quantized weight, but {why}")
        items.append(Item(name, each.size, partial(_dense, each)))
    return config, items


def _is_quantized(name: str, stored: dict[str, _Stored]) -> bool:
    last = name.rpartition(".")[2]
    # Stacked experts are parameters with names of their own, which their scales extend.
    scaled = any(name + suffix in stored for suffix in ("_scale", "_scale_inv", "_weight_scale"))
    is_matrix = last == "weight" or last.endswith("_blocks") or scaled
    return last in _NEVER_ALONE or (is_matrix and stored[name].dtype not in _DENSE)


def _listing(shards: _folder.Shards) -> dict[str, _Stored]:
    """Of a tensor's copies `transformers` takes the last. So do we, if the index names that one."""
    stored: dict[str, _Stored] = {}
    earlier: dict[str, Path] = {}
    for file in shards.files:
        with blaming(file.name):
            own = _header(file)
        earlier |= {name: stored[name].file for name in own if name in stored}
        stored |= own
    for name, file in earlier.items():
        if (last := stored[name].file) != shards.homes.get(name):
            raise ArgumentError(f"{last.name}: {name}: it is in {file.name} too")
    for name, file in shards.homes.items():
        if name not in stored:
            raise ArgumentError(f"{name}: expected it in {file.name}, which lacks it")
    return stored


def _header(file: Path) -> dict[str, _Stored]:
    """The library checks it, but gives no offsets, and does not say which tensor is cut short."""
    length = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > length:
            raise ArgumentError("it is truncated within its header, or is not a safetensors file")
        try:
            listed = json.loads(stream.read(start - 8))
            listed.pop("__metadata__", None)
            spans = sorted((*each["data_offsets"], name, each) for name, each in listed.items())
            for _, end, name, _ in spans:
                with blaming(name):
                    check_end(start + end, length)
            safe_open(file, "np")
        except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as why:
            raise ArgumentError(f"its header is damaged ({why})") from None
    return {
        name: _Stored(name, file, start + at, end - at, each["dtype"], each["shape"])
        for at, end, name, each in spans
    }


def _dense(stored: _Stored) -> tuple[Any, None]:
    return stored.read(), None


def _weight(name: str, recipe: Recipe, parts: dict[str, _Stored]) -> tuple[Any, str | None]:
    tensors = {key: part.read() for key, part in parts.items()}
    try:
        return recipe.build(**tensors), recipe.act_quant
    except (ArgumentError, UnsupportedError) as why:
        key, _, cause = str(why).partition(": ")
        known = key in recipe.tensors
        raise type(why)(f"{recipe.tensors[key]}: {cause}" if known else f"{name}: {why}") from None
