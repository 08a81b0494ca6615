"""GGUF files, whole or split."""

import re
from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf

from kernmill.errors import ArgumentError, UnsupportedError, _unknown
from kernmill.formats._checkpoint import Item, blaming, check_end, read_bytes
from kernmill.formats._ggml import DENSE, from_gguf, size_of
from kernmill.formats._gguf_header import read_header
from kernmill.formats._recipe import Settings
from kernmill.runtime.weights.ggml import BLOCKS

_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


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
    header, length = read_header(path), path.stat().st_size
    items, spans = [], []
    for name, shape, number, offset in header.tensors:
        with blaming(name):
            if (kind := _NAMES.get(number, str(number))) not in (*DENSE, *BLOCKS):
                raise UnsupportedError(_unknown("GGUF type", kind, (*DENSE, *BLOCKS)))
            start, size = header.data_start + offset, size_of(kind, shape)
            check_end(start + size, length)
            if offset % header.alignment:
                raise ArgumentError(f"its offset, {offset}, is no multiple of {header.alignment}")
        spans.append((start, start + size, name))
        items.append(Item(name, size, partial(_read, path, name, start, kind, shape)))
    for (_, end, name), (start, _, following) in pairwise(sorted(spans)):
        if start < end:
            raise ArgumentError(f"{name}: its type, shape or offset makes it overlap {following}")
    return header.metadata, items


def _read(path: Path, name: str, start: int, kind: str, shape: list[int]) -> tuple[Any, None]:
    with blaming(name):
        return from_gguf(read_bytes(path, start, size_of(kind, shape)), kind, shape), None
