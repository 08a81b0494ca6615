"""GGUF files, whole or split."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.formats._checkpoint import Item, blaming
from kernmill.formats._ggml import DENSE, from_gguf, size_of
from kernmill.runtime.ggml import BLOCKS

_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class _Header(gguf.GGUFReader):
    """The library's own view of the tensors fails on a bad one without saying which."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.listed = fields


def contents(path: Path) -> tuple[dict[str, Any], list[Item]]:
    config, items = _one_file(path)
    if (count := config.get("split.count", 1)) > 1:
        if not (match := re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", path.name)):
            raise ArgumentError(f"expected the first of {count} parts, named *-00001-of-*.gguf")
        for number in range(2, count + 1):
            with blaming(name := f"{match[1]}-{number:05}{match[2]}"):
                own, more = _one_file(path.with_name(name))
                if (found := own.get("split.no", 0) + 1) != number:
                    raise ArgumentError(f"expected part {number}, got part {found}")
            items += more
    return config, items


def _one_file(path: Path) -> tuple[dict[str, Any], list[Item]]:
    try:
        header = _Header(path)
        config = {name: field.contents() for name, field in header.fields.items()}
        listed = {field.name: [p.tolist() for p in field.parts[3:]] for field in header.listed}
    except (ValueError, IndexError, KeyError, OverflowError) as why:
        raise ArgumentError(f"its GGUF header is truncated or damaged ({why})") from None
    if header.byte_order != "I":
        raise UnsupportedError("expected a little-endian GGUF file")
    if header.listed and header.data_offset > path.stat().st_size:
        raise ArgumentError("its GGUF header is truncated")
    if len(listed) < len(header.listed):
        raise ArgumentError("its GGUF header names a tensor twice")
    items, length = [], path.stat().st_size
    for name, (sizes, [number], [offset]) in listed.items():
        shape = sizes[::-1]
        with blaming(name):
            if (kind := _NAMES.get(number, number)) not in (*DENSE, *BLOCKS):
                raise UnsupportedError(_unknown("GGUF type", kind, (*DENSE, *BLOCKS)))
            start, size = int(header.data_offset) + offset, size_of(kind, shape)
            if start + size > length:
                raise ArgumentError(
                    f"the file is truncated: it has {length} bytes, and this tensor ends at"
                    f" {start + size}"
                )
        items.append(Item(name, size, partial(_read, path, name, start, kind, shape)))
    return {key: value for key, value in config.items() if not key.startswith("GGUF.")}, items


def _read(path: Path, name: str, start: int, kind: str, shape: list[int]) -> tuple[Any, None]:
    data = torch.empty(size_of(kind, shape), dtype=torch.uint8)
    with path.open("rb") as file, blaming(name):
        file.seek(start)
        return from_gguf(data[: file.readinto(data.numpy().data)], kind, shape), None
