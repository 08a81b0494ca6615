"""Migrates the Vulkan shaders of kernmill 0.1.0, which mark their inputs as read-only.

Builds now leave the marks out: targets/toolchain/spirv.py says why.
"""

import re
import struct
from collections.abc import Iterator, Sequence

# A shader's magic number and version. IREE stores it as an array, after its count of words.
_START = re.compile(rb"\x03\x02\x23\x07\x00[\x00-\x06]\x01\x00")
_HEADER_WORDS = 5
_READ_ONLY = 3 << 16 | 71, 24  # The words around the id in `OpDecorate id NonWritable`.


def migrated(module: bytes) -> bytes:
    """A shader gets shorter where it lies, so that nothing else moves."""
    data = bytearray(module)
    for start in (found.start() for found in _START.finditer(module)):
        (count,) = struct.unpack_from("<I", module, start - 4)
        kept = [*_without_marks(struct.unpack_from(f"<{count}I", module, start))]
        struct.pack_into(f"<{1 + len(kept)}I", data, start - 4, len(kept), *kept)
    return bytes(data)


def _without_marks(words: Sequence[int]) -> Iterator[int]:
    """An instruction's first word has its length above its opcode."""
    yield from words[: (start := _HEADER_WORDS)]
    while start < len(words):
        instruction = words[start : start + max(words[start] >> 16, 1)]
        start += len(instruction)
        if instruction[::2] != _READ_ONLY:
            yield from instruction
