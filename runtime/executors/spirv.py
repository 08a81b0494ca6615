"""Mends an artifact's shaders as they are loaded, for two faults that only a real GPU shows."""

import re
import struct
from collections.abc import Iterator, Sequence

# A shader's magic number and version. IREE stores it as an array, after its count of words.
_START = re.compile(rb"\x03\x02\x23\x07\x00[\x00-\x06]\x01\x00")
_HEADER_WORDS = 5
# Opcodes, each with the operands that follow the id that it applies to.
_READ_ONLY, _THREAD_INDEX, _THREADS = (71, 24), (71, 11, 27), (16, 17)


def mended(module: bytes) -> bytes:
    """A shader gets shorter where it lies, so that nothing else moves."""
    data = bytearray(module)
    for start in (found.start() for found in _START.finditer(module)):
        (count,) = struct.unpack_from("<I", module, start - 4)
        words = struct.unpack_from(f"<{count}I", module, start)
        kept = [*words[:_HEADER_WORDS], *_mend(list(_instructions(words)))]
        struct.pack_into(f"<{1 + len(kept)}I", data, start - 4, len(kept), *kept)
    return bytes(data)


def _mend(instructions: Sequence[Sequence[int]]) -> Iterator[int]:
    """Inputs lose the hint `NonWritable`: NVIDIA's driver takes it for a sum of their type too.

    A stored shader may give all its threads the same work, on which they would race. It gets one.
    """
    is_divided = any(_is(_THREAD_INDEX, each) for each in instructions)
    for each in instructions:
        if _is(_THREADS, each) and not is_divided:
            yield from (*each[:3], 1, 1, 1)
        elif not _is(_READ_ONLY, each):
            yield from each


def _is(kind: tuple[int, ...], instruction: Sequence[int]) -> bool:
    return (instruction[0] & 0xFFFF, *instruction[2 : 1 + len(kind)]) == kind


def _instructions(words: Sequence[int]) -> Iterator[Sequence[int]]:
    """An instruction's first word has its length above its opcode."""
    start = _HEADER_WORDS
    while start < len(words):
        end = start + max(words[start] >> 16, 1)
        yield words[start:end]
        start = end
