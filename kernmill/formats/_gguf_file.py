"""GGUF files, whole or split."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from kernmill.errors import ArgumentError
from kernmill.formats._checkpoint import Item, Unread, blaming, check_end, read_bytes
from kernmill.formats._ggml import DENSE, QUANTIZED, from_gguf, refusal, size_of
from kernmill.formats._gguf_header import read_header
from kernmill.formats._recipe import Settings

_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_NAMES |= {block.number: name for name, block in QUANTIZED.items()}


class _Stored(NamedTuple):
    name: str
    file: Path
    start: int
    type: str
    shape: list[int]

    @property
    def is_known(self) -> bool:
        return self.type in DENSE or self.type in QUANTIZED

    @property
    def size(self) -> int:
        return size_of(self.type, self.shape) if self.is_known else 0

    def read(self, scale: "_Stored | None" = None) -> tuple[Any, None]:
        if not self.is_known:
            return Unread(refusal(self.type)), None
        with blaming(self.name):
            data = read_bytes(self.file, self.start, self.size)
            return from_gguf(data, self.type, self.shape, scale=scale and scale.read()[0]), None


def contents(path: Path) -> tuple[dict[str, Any], list[Item]]:
    config, stored = _one_file(path)
    settings = Settings("metadata", config)
    if (count := settings.get("split.count", int, 1)) > 1:
        if not (match := re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", path.name)):
            raise ArgumentError(f"expected the first of {count} parts, named *-00001-of-*.gguf")
        for number in range(2, count + 1):
            with blaming(name := f"{match[1]}-{number:05}{match[2]}"):
                own, more = _one_file(path.with_name(name))
                if (found := Settings("metadata", own).get("split.no", int, 0) + 1) != number:
                    raise ArgumentError(f"expected part {number}, got part {found}")
            stored += more
        if len(stored) != (due := settings.get("split.tensors.count", int, len(stored))):
            raise ArgumentError(f"expected {due} tensors in its {count} parts, got {len(stored)}")
    if twice := [name for name, times in Counter(i.name for i in stored).items() if times > 1]:
        raise ArgumentError(f"{twice[0]}: it is listed twice")
    return config, [*_items({each.name: each for each in stored})]


def _items(stored: dict[str, _Stored]) -> Iterator[Item]:
    """llama.cpp keeps the second scale of an NVFP4 weight in a tensor beside it."""
    scales = {
        name: stored.pop(name.removesuffix("weight") + "scale", None)
        for name in [name for name, each in stored.items() if each.type == "NVFP4"]
    }
    for name, each in stored.items():
        yield Item(name, each.size, partial(each.read, scales.get(name)))


def _one_file(path: Path) -> tuple[dict[str, Any], list[_Stored]]:
    header, length = read_header(path), path.stat().st_size
    stored = []
    for name, shape, number, offset in header.tensors:
        each = _Stored(
            name, path, header.data_start + offset, _NAMES.get(number, str(number)), shape
        )
        with blaming(name):
            check_end(each.start + each.size, length)
            if offset % header.alignment:
                raise ArgumentError(f"its offset, {offset}, is no multiple of {header.alignment}")
        stored.append(each)
    for one, following in pairwise(sorted(stored, key=lambda each: (each.start, each.size))):
        if following.start < one.start + one.size:
            raise ArgumentError(
                f"{one.name}: its type, shape or offset makes it overlap {following.name}"
            )
    return header.metadata, stored
