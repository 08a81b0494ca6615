"""The header of a GGUF file. The `gguf` package's reader makes two NumPy arrays of every token."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kernmill.errors import ArgumentError, UnsupportedError

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # In `struct`'s codes.


class TensorInfo(NamedTuple):
    name: str
    shape: list[int]  # In torch's order.
    type: int
    offset: int  # From the start of the data.


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    alignment: int
    data_start: int


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        try:
            return _Parser(file).header()
        except (ValueError, RecursionError) as why:
            raise ArgumentError(f"its GGUF header is truncated or damaged ({why})") from None


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._at, self._length = file, 0, os.fstat(file.fileno()).st_size

    def header(self) -> Header:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start with 'GGUF'")
        if (version := self._integer(4)) not in (2, 3):
            raise UnsupportedError(f"expected little-endian GGUF of version 2 or 3, got {version}")
        tensor_count, key_count = self._integer(8), self._integer(8)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._string().decode()) in metadata:
                raise ValueError(f"it has {key} twice")
            [metadata[key]] = self._values(self._integer(4), 1)
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment is {alignment!r}, and no power of two")
        if (data_start := self._at + -self._at % alignment) > self._length and tensors:
            raise ValueError("it ends before its tensors")
        return Header(metadata, tensors, alignment, data_start)

    def _tensor(self) -> TensorInfo:
        name, sizes = self._string().decode(), self._numbers("Q", self._integer(4))
        return TensorInfo(name, sizes[::-1], self._integer(4), self._integer(8))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:  # A token may be part of a character.
            return [self._string().decode(errors="surrogateescape") for _ in range(count)]
        if kind == _ARRAY:
            return [self._values(self._integer(4), self._integer(8)) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"{kind} is no type of metadata")
        return self._numbers(_SCALARS[kind], count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _string(self) -> bytes:
        return self._bytes(self._integer(8))

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, size: int) -> bytes:
        self._at += size
        if self._at > self._length:
            raise ValueError(f"it reaches past the file's {self._length} bytes")
        return self._file.read(size)
