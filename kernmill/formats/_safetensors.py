"""safetensors files, and the JSON beside them."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._checkpoint import Item, blaming, check_end
from kernmill.formats._methods import quantized_layers
from kernmill.formats._recipe import Recipe, Settings
from kernmill.runtime.weight import Weight

_INDEX = "model.safetensors.index.json"
# Where quantizers write their settings, if not into config.json, and the method that it implies.
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_NEVER_ALONE = (
    *("qweight", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv"),
    *("weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_scale_2", "bitmask"),
)
_DENSE = ("F64", "F32", "F16", "BF16")


class _Stored(NamedTuple):
    file: Path
    size: int
    dtype: str


class _Reader:
    """Pages stay in memory while their file is open, but each opening parses its whole header.

    So small tensors share an opening, until they add up to a quarter of the largest.
    """

    def __init__(self, stored: dict[str, _Stored]) -> None:
        self._stored = dict(stored)
        self._most = max((each.size for each in stored.values()), default=0) // 4
        self._open: dict[Path, Any] = {}
        self._held = 0

    def mapped(self, name: str) -> Any:
        file, size, dtype = self._stored[name]
        if self._held + size > self._most:
            self._open, self._held = {}, 0
        opened = self._open.get(file) or safe_open(file, "pt")
        if size <= self._most:
            self._open[file] = opened
            self._held += size
        try:
            return opened.get_tensor(name)
        except (SafetensorError, AttributeError, RuntimeError) as why:
            raise UnsupportedError(f"{name}: torch cannot read it as {dtype} ({why})") from None


def contents(path: Path) -> tuple[dict[str, Any], list[Item]]:
    folder = path if path.is_dir() else path.parent
    config = _json(folder / "config.json")
    stored = _listing(path)
    items, settings, reader = [], _settings(folder, config), _Reader(stored)
    for name, recipe in quantized_layers(settings, stored) if settings else ():
        if missing := [part for part in recipe.tensors.values() if part not in stored]:
            raise ArgumentError(f"{missing[0]}: expected this tensor for {name}, but it is missing")
        size = sum(stored.pop(part).size for part in recipe.tensors.values())
        items.append(Item(name, size, partial(_weight, reader, name, recipe)))
    quantized = {item.name for item in items}
    for name, each in stored.items():
        if name in quantized:
            raise ArgumentError(f"{name}: the checkpoint has it both quantized and dense")
        if _is_quantized(name, stored):
            why = "it is part of no whole layer" if settings else "there is no quantization config"
            raise ArgumentError(f"{name}: it belongs to a quantized weight, but {why}")
        items.append(Item(name, each.size, partial(_dense, reader, name)))
    return config, items


def _is_quantized(name: str, stored: dict[str, _Stored]) -> bool:
    last = name.rpartition(".")[2]
    # Stacked experts are parameters with names of their own, which their scales extend.
    scaled = any(name + suffix in stored for suffix in ("_scale", "_scale_inv", "_weight_scale"))
    is_matrix = last == "weight" or last.endswith("_blocks") or scaled
    return last in _NEVER_ALONE or (is_matrix and stored[name].dtype not in _DENSE)


def _json(file: Path) -> dict[str, Any]:
    """Empty, if there is no such file."""
    try:
        found = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as why:
        raise ArgumentError(f"{file.name}: it is truncated or is not JSON ({why})") from None
    if not isinstance(found, dict):
        raise ArgumentError(f"{file.name}: expected a JSON object, got {type(found).__name__}")
    return found


def _settings(folder: Path, config: dict[str, Any]) -> Settings | None:
    """The first that name a method. Early ModelOpt's in config.json do not."""
    holders = config, Settings("config.json.text_config", config.get("text_config") or {}).values
    keys = "quantization_config", "compression_config"
    found = [Settings(key, holder[key]) for holder in holders for key in keys if holder.get(key)]
    if named := [settings for settings in found if "quant_method" in settings.values]:
        return named[0]
    for name, method in _OWN_FILES.items():
        if own := _json(folder / name):
            values = Settings(name, own.get("quantization", own)).values
            return Settings(name, {"quant_method": method, **values})
    return found[0] if found else None


def _listing(path: Path) -> dict[str, _Stored]:
    listed = _json(path / _INDEX) if path.is_dir() else {}
    table = Settings(f"{_INDEX}.weight_map", listed.get("weight_map", {}))
    index = {name: table.get(name, str) for name in table.values}
    for name, file in index.items():
        if not (path / file).is_file():
            raise ArgumentError(f"{name}: expected it in {file}, which is missing")
    files = {path / file for file in index.values()} or {*path.glob("*.safetensors")}
    if path.is_dir() and not files:
        raise UnsupportedError(
            "expected .safetensors files in this folder; a GGUF file needs naming"
        )
    if not index:
        _check_shards({file.name for file in files})
    stored: dict[str, _Stored] = {}
    for file in sorted(files) or [path]:
        with blaming(file.name):
            for name, each in _header(file).items():
                if stored.setdefault(name, each) is not each:
                    raise ArgumentError(f"{name}: it is in {stored[name].file.name} too")
    if absent := [name for name in index if name not in stored]:
        raise ArgumentError(f"{absent[0]}: expected it in {index[absent[0]]}, which lacks it")
    return stored


def _check_shards(names: set[str]) -> None:
    """Without an index, their names say how many there are. Some count from 0."""
    shards = (re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.safetensors)", name) for name in names)
    for stem, rest, count in sorted({shard.groups() for shard in shards if shard}):
        first = int(f"{stem}00000{rest}" not in names)
        for number in range(first, first + int(count)):
            if (name := f"{stem}{number:05}{rest}") not in names:
                raise ArgumentError(f"{name}: expected this part, but it is missing")


def _header(file: Path) -> dict[str, _Stored]:
    """The library gives no sizes, and does not say which tensor a file cuts short."""
    length = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > length:
            raise ArgumentError("it is truncated within its header, or is not a safetensors file")
        try:
            listed = json.loads(stream.read(start - 8))
            listed.pop("__metadata__", None)
            spans = sorted((*each["data_offsets"], name) for name, each in listed.items())
            for _, end, name in spans:
                with blaming(name):
                    check_end(start + end, length)
            safe_open(file, "pt")
        except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as why:
            raise ArgumentError(f"its header is damaged ({why})") from None
    return {name: _Stored(file, end - at, listed[name]["dtype"]) for at, end, name in spans}


def _dense(reader: _Reader, name: str) -> tuple[Any, None]:
    return reader.mapped(name).clone(), None


def _weight(reader: _Reader, name: str, recipe: Recipe) -> tuple[Weight, str | None]:
    tensors = {key: reader.mapped(part) for key, part in recipe.tensors.items()}
    try:
        return recipe.build(**tensors), recipe.act_quant
    except (ArgumentError, UnsupportedError) as why:
        key, _, cause = str(why).partition(": ")
        known = key in recipe.tensors
        raise type(why)(f"{recipe.tensors[key]}: {cause}" if known else f"{name}: {why}") from None
