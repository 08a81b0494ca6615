"""Which of a folder's files make up its checkpoint, by the rules of `transformers`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._recipe import Settings

# In the order of preference.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# Where quantizers write their settings, if not into config.json, and the method that it implies.
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Shards(NamedTuple):
    files: list[Path]
    homes: dict[str, Path]  # Each tensor's file, if there is an index.


def read_json(file: Path) -> dict[str, Any]:
    """Empty, if there is no such file."""
    try:
        found = json.loads(file.read_bytes()) if file.exists() else {}
    except (ValueError, RecursionError) as why:
        raise ArgumentError(f"{file.name}: it is truncated or is not JSON ({why})") from None
    if not isinstance(found, dict):
        raise ArgumentError(f"{file.name}: expected a JSON object, got {type(found).__name__}")
    return found


def shards(folder: Path, config: dict[str, Any]) -> Shards:
    usual = next((name for name in _WEIGHTS if (folder / name).is_file()), None)
    if (name := Settings("config.json", config).get("transformers_weights", str, usual)) is None:
        return Shards(_unlisted_shards(folder), {})
    if not name.endswith((".safetensors", ".safetensors.index.json")):
        raise UnsupportedError(f"expected .safetensors files, but the model's weights are {name}")
    file = _member(folder, name, "config.json.transformers_weights")
    if file.suffix == ".safetensors":
        return Shards([file], {})
    table = Settings(f"{name}.weight_map", read_json(file).get("weight_map") or None)
    index = {tensor: table.get(tensor, str) for tensor in table.values}
    owners = {shard: tensor for tensor, shard in index.items()}
    files = {shard: _member(folder, shard, owners[shard]) for shard in sorted(owners)}
    return Shards([*files.values()], {tensor: files[shard] for tensor, shard in index.items()})


def _member(folder: Path, name: str, owner: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ArgumentError(f"{owner}: expected a file inside the folder, got {name}")
    if not (folder / name).is_file():
        raise ArgumentError(f"{owner}: expected it in {name}, which is missing")
    return folder / name


def _unlisted_shards(folder: Path) -> list[Path]:
    """Under names of a quantizer's own. Those say how many there are; some count from 0."""
    if not (names := {file.name for file in folder.glob("*.safetensors")}):
        raise UnsupportedError(
            "expected .safetensors files in this folder; a GGUF file needs naming"
        )
    parts = (re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.safetensors)", name) for name in names)
    for stem, rest, count in sorted({part.groups() for part in parts if part}):
        first = int(f"{stem}00000{rest}" not in names)
        for number in range(first, first + int(count)):
            if (name := f"{stem}{number:05}{rest}") not in names:
                raise ArgumentError(f"{name}: expected this part, but it is missing")
    return [folder / name for name in sorted(names)]


def quantization_config(folder: Path, config: dict[str, Any], has_codes: bool) -> Settings | None:
    """The first that names a method. Early ModelOpt's in config.json does not.

    Beside tensors that are all dense, a quantizer's own file is left over from another model.
    """
    text = Settings("config.json.text_config", config.get("text_config") or {}).values
    holders = config, text, *(config.get(name) for name in ("decoder", "generator"))
    found = [
        Settings(key, holder[key])
        for holder in holders
        for key in ("quantization_config", "compression_config")
        if isinstance(holder, dict) and holder.get(key)
    ]
    if named := [settings for settings in found if "quant_method" in settings.values]:
        return named[0]
    for name, method in _OWN_FILES.items() if has_codes or found else ():
        if own := read_json(folder / name):
            values = Settings(name, own.get("quantization", own)).values
            return Settings(name, {"quant_method": method, **values})
    return found[0] if found else None
