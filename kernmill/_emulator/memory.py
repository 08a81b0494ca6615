"""The emulated GPU's memory, and the script that has the machine launch kernels on it."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernmill._emulator import build
from kernmill.targets import Target

_BASE, _GAP = 0x2000_0000_0000, 4096


class Launch(NamedTuple):
    library: Path
    blocks: int
    threads: int
    shared_bytes: int
    arguments: Sequence[int]


class Memory:
    """An arena that is poisoned except for its buffers, so an access beside one is caught."""

    def __init__(self) -> None:
        self._arena = bytearray()
        self._regions: list[tuple[int, int]] = []

    def place(self, data: bytes, like: int = 0) -> int:
        """The address of a copy, which is aligned as the address `like` is."""
        self._arena += bytes(_GAP + -len(self._arena) % 256 + like % 256)
        self._regions.append((_BASE + len(self._arena), len(data)))
        self._arena += data
        return self._regions[-1][0]

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._arena[address - _BASE : address - _BASE + size])

    def run(self, target: Target, launches: Sequence[Launch]) -> None:
        self._arena += bytes(_GAP + -len(self._arena) % _GAP)
        script = [_words(target.warp, target.shared_bytes, _BASE, len(self._arena))]
        script.append(bytes(self._arena))
        script.append(_words(len(self._regions), *(n for pair in self._regions for n in pair)))
        script.append(_words(len(launches)))
        for library, blocks, threads, shared_bytes, arguments in launches:
            script += _words(len(bytes(library))), bytes(library)
            script.append(_words(blocks, threads, shared_bytes, len(arguments), *arguments))
        self._arena = bytearray(build.execute(build.machine(), given=b"".join(script)))


def _words(*words: int) -> bytes:
    return struct.pack(f"{len(words)}Q", *words)
