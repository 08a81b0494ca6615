"""Reads a checkpoint from its files."""

import os
import warnings
from collections.abc import Collection
from pathlib import Path

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._checkpoint import Checkpoint, Unread, blaming
from kernmill.runtime.drivers import devices


def load(
    path: str | os.PathLike[str],
    *,
    device: object = None,
    progress: bool = True,
    ignore_keys: Collection[str] = (),
) -> Checkpoint:
    """Read a GGUF file, or safetensors: a folder, or one file. Gives torch tensors and `Weight`s.

    A quantized layer's tensors become one `Weight`, named "<layer>.weight". With `device`, each
    goes there, packed for it, before the next is read. `progress` shows a bar on stderr.
    `ignore_keys` are keys of the quantization config that do not change the numbers.
    """
    from tqdm.auto import tqdm

    from kernmill.formats import _gguf_file, _safetensors

    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        raise ArgumentError(f"path: expected a file or a folder that exists, got {str(path)!r}")
    if not isinstance(ignore_keys, list | tuple | set) or {*map(type, ignore_keys)} - {str}:
        raise ArgumentError(f"ignore_keys: expected a list of strings, got {ignore_keys!r}")
    path = Path(path)
    place = None if device is None else devices.canonical(device)
    try:
        with blaming(path):
            if _is_gguf(path):
                config, items = _gguf_file.contents(path)
            else:
                config, items = _safetensors.contents(path, ignore_keys)
            checkpoint = Checkpoint(config)
            total, hidden = sum(item.size for item in items), not progress
            with tqdm(None, path.name, total, unit="B", unit_scale=True, disable=hidden) as bar:
                for item in items:
                    value, act_quant = item.read()
                    if isinstance(value, Unread):
                        warnings.warn(f"{item.name} is left out: {value.why}", stacklevel=2)
                        checkpoint.unread[item.name] = value.why
                        continue
                    checkpoint[item.name] = value.to(place) if place else value
                    del value  # Or its copy on the host would stay while the next is read.
                    if act_quant:
                        checkpoint.act_quant[item.name] = act_quant
                    bar.update(item.size)
    except OSError as why:
        raise ArgumentError(f"{path}: {why}") from None
    return checkpoint


def _is_gguf(path: Path) -> bool:
    if path.is_dir() or path.suffix == ".safetensors":
        return False
    with path.open("rb") as file:
        if path.suffix != ".gguf" and file.read(4) != b"GGUF":
            raise UnsupportedError("expected a folder, a .safetensors file or a GGUF file")
    return True
