"""Loads a shared object that needs nothing from outside, which is all that IREE's loader takes."""

import ctypes
import struct

from kernmill._conformance.runner import Mismatch
from kernmill._conformance.runners.qemu.guest import Guest

_HEADER = "32x QQ 8x H 2x H"
_SEGMENT, _SECTION = "I 4x QQ 8x QQ 8x", "4x I 16x QQ I 20x"
_LOADED, _RELOCATIONS, _DYNAMIC_SYMBOLS = 1, 4, 11
_RELATIVE = (3, 1027)  # On RISC-V and Arm.


def load(elf: bytes, guest: Guest) -> dict[str, int]:
    """Gives the addresses of its exports."""
    segments_at, sections_at, segment_count, section_count = struct.unpack_from(_HEADER, elf)
    segments = struct.iter_unpack(_SEGMENT, elf[segments_at:][: 56 * segment_count])
    sections = [*struct.iter_unpack(_SECTION, elf[sections_at:][: 64 * section_count])]
    image = b""
    for kind, offset, address, stored, size in segments:
        if kind == _LOADED:
            image = image.ljust(address, b"\0") + elf[offset : offset + stored].ljust(size, b"\0")
    base, exports = guest.place(image, alignment=4096), {}
    for kind, offset, size, link in sections:
        if kind == _RELOCATIONS:
            for place, how, addend in struct.iter_unpack("QQq", elf[offset : offset + size]):
                if how not in _RELATIVE:
                    raise Mismatch(f"the executable imports a symbol: relocation {how:#x}")
                ctypes.c_uint64.from_address(base + place).value = base + addend
        elif kind == _DYNAMIC_SYMBOLS:
            names = elf[sections[link][1] :]
            for name, value in struct.iter_unpack("I 4x Q 8x", elf[offset : offset + size]):
                exports[names[name:].partition(b"\0")[0].decode()] = base + value
    return exports
