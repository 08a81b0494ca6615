"""GGUF files, whole or split."""

import re
from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import torch

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.formats._checkpoint import Item, blaming, check_end
from kernmill.formats._ggml import DENSE, from_gguf, size_of
from kernmill.formats._recipe import Settings
from kernmill.runtime.ggml import BLOCKS

_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


class _Header(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: Any = 1, *more: Any, **named: Any) -> Any:
        """The library reads nothing past the end, for as long as a damaged count tells it to."""
        found = super()._get(offset, dtype, count, *more, **named)
        if len(found) != count:
            raise ValueError(f"it reaches past the file's {len(self.data)} bytes")
        return found

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The library's own view of the tensors fails on a bad one without saying which."""
        self.listed = fields


def contents(path: Path) -> tuple[dict[str, Any], list[Item]]:
    config, items = _one_file(path)
    settings = Settings("metadata", config)
    if (count := settings.get("split.count", int, 1)) > 1:
        if not (match := re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", path.name)):
            raise ArgumentError(f"expected the first of {count} parts, named *-00001-of-*.gguf")
        for number in range(2, count + 1):
            with blaming(name := f"{match[1]}-{number:05}{match[2]}"):
                own, more = _one_file(path.with_name(name))
                if (found := Settings("metadata", own).get("split.no", int, 0) + 1) != number:
                    raise ArgumentError(f"expected part {number}, got part {found}")
            items += more
        if len(items) != (due := settings.get("split.tensors.count", int, len(items))):
            raise ArgumentError(f"expected {due} tensors in its {count} parts, got {len(items)}")
    if twice := [name for name, times in Counter(i.name for i in items).items() if times > 1]:
        raise ArgumentError(f"{twice[0]}: it is listed twice")
    return config, items


def _one_file(path: Path) -> tuple[dict[str, Any], list[Item]]:
    try:
        header = _Header(path)
        config = {name: field.contents() for name, field in header.fields.items()}
        listed: list[Any] = [(f.name, *(p.tolist() for p in f.parts[3:])) for f in header.listed]
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError) as why:
        raise ArgumentError(f"its GGUF header is truncated or damaged ({why})") from None
    if header.byte_order != "I":
        raise UnsupportedError("expected a little-endian GGUF file")
    items, spans, first, length = [], [], int(header.data_offset), len(header.data)
    if listed and first > length:
        raise ArgumentError("its GGUF header is truncated")
    for name, sizes, [number], [offset] in listed:
        shape = sizes[::-1]
        with blaming(name):
            if (kind := _NAMES.get(number, str(number))) not in (*DENSE, *BLOCKS):
                raise UnsupportedError(_unknown("GGUF type", kind, (*DENSE, *BLOCKS)))
            start, size = first + offset, size_of(kind, shape)
            check_end(start + size, length)
            if offset % int(header.alignment):
                raise ArgumentError(f"its offset, {offset}, is no multiple of {header.alignment}")
        spans.append((start, start + size, name))
        items.append(Item(name, size, partial(_read, path, name, start, kind, shape)))
    for (_, end, name), (start, _, following) in pairwise(sorted(spans)):
        if start < end:
            raise ArgumentError(f"{name}: its type, shape or offset makes it overlap {following}")
    return {key: value for key, value in config.items() if not key.startswith("GGUF.")}, items


def _read(path: Path, name: str, start: int, kind: str, shape: list[int]) -> tuple[Any, None]:
    data = torch.empty(size_of(kind, shape), dtype=torch.uint8)
    with path.open("rb") as file, blaming(name):
        file.seek(start)
        return from_gguf(data[: file.readinto(data.numpy().data)], kind, shape), None
