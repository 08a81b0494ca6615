"""Loads an artifact's executables into a guest, and has this machine's IREE dispatch to them.

The structures are those of IREE's executable_library.h, which are alike on all 64-bit machines.
"""

import ctypes
import io
import itertools
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kernmill._conformance.runner import Mismatch
from kernmill._conformance.runners.qemu.guest import Guest, linked
from kernmill.runtime.artifact import Artifact
from kernmill.targets import host

_FORMATS = {
    "x86_64": b"embedded-elf-x86_64",
    "aarch64": b"embedded-elf-arm_64",
    "riscv64": b"embedded-elf-riscv_64",
}
_QUERY = "iree_hal_executable_library_query"
_MARK = b"callback"
# An executable for this machine, in which the address of a callback replaces the mark.
_STAND_IN = f"""
extern "C" __attribute__((visibility("default"))) long {_QUERY}(unsigned version) {{
  static const volatile long callback = {int.from_bytes(_MARK, "little")};
  return ((long (*)(long, long, long))callback)(version, 0, 0);
}}
"""
_SMALL_LIBRARY = "-shared", "-s", "--hash-style=sysv", "--no-rosegment", "-znorelro"
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 3)

_LOAD, _RELOCATIONS, _DYNAMIC_SYMBOLS = 1, 4, 11
_RELATIVE = (3, 1027)  # On RISC-V and Arm.
_EXPORTS = struct.Struct("24x I Q")  # Of a library: their count, and their table.
_DISPATCH = struct.Struct("IIHH IIHBB QQQ")
_WORKGROUP = struct.Struct("IIHH I QI 4x")


@contextmanager
def forwarded(artifact: Artifact, guest: Guest) -> Iterator[Artifact]:
    """The artifact with stand-ins for its executables. Raises what went wrong in their calls."""
    here, forwarder = host.cpu_target(), _Forwarder(guest)
    theirs, ours = (
        _FORMATS[features[0]] for features in (artifact.manifest.features, here.features)
    )
    data = _replaced(
        artifact.data, *(struct.pack("I", len(name)) + name for name in (theirs, ours))
    )
    with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
        for elf in (archive.read(name) for name in archive.namelist() if name.endswith(".so")):
            query = forwarder.callback(partial(forwarder.library, _load(elf, guest)))
            stand_in = linked(_STAND_IN, here, *_SMALL_LIBRARY)
            data = _replaced(data, elf, _replaced(stand_in, _MARK, struct.pack("Q", query)))
    try:
        yield Artifact(artifact.manifest, data)
    finally:
        if forwarder.error:
            raise forwarder.error from None


def _replaced(data: bytes, old: bytes, new: bytes) -> bytes:
    assert len(new) <= len(old)
    return data.replace(old, new.ljust(len(old), b"\0"))


def _load(elf: bytes, guest: Guest) -> int:
    """Gives the address of the query function."""
    segments_at, sections_at, segment_count, section_count = struct.unpack_from(
        "32x QQ 8x H 2x H", elf
    )
    segments = struct.iter_unpack("I 4x QQ 8x QQ 8x", elf[segments_at:][: 56 * segment_count])
    sections = list(
        struct.iter_unpack("4x I 16x QQ I 20x", elf[sections_at:][: 64 * section_count])
    )
    image = b""
    for kind, offset, address, stored, size in segments:
        if kind == _LOAD:
            image = image.ljust(address, b"\0") + elf[offset : offset + stored].ljust(size, b"\0")
    base, symbols = guest.place(image, alignment=4096), {}
    for kind, offset, size, link in sections:
        if kind == _RELOCATIONS:
            for place, how, addend in struct.iter_unpack("QQq", elf[offset : offset + size]):
                if how not in _RELATIVE:
                    raise Mismatch(
                        f"the executable needs a symbol from outside: relocation {how:#x}"
                    )
                ctypes.c_uint64.from_address(base + place).value = base + addend
        elif kind == _DYNAMIC_SYMBOLS:
            for name, value in struct.iter_unpack("I 4x Q 8x", elf[offset : offset + size]):
                symbols[elf[sections[link][1] + name :].partition(b"\0")[0].decode()] = value
    return base + symbols[_QUERY]


def _read(layout: struct.Struct, address: int) -> tuple[Any, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))


class _Forwarder:
    def __init__(self, guest: Guest) -> None:
        self._guest, self._environment = guest, guest.place(bytes(256))
        self._callbacks: list[object] = []
        self.error: BaseException | None = None

    def callback(self, function: Callable[[int, int, int], int], failure: int = 0) -> int:
        def guarded(*arguments: int) -> int:
            try:
                return function(*arguments)
            except BaseException as why:  # It cannot pass through IREE.
                self.error = self.error or why
                return failure

        self._callbacks.append(kept := _CALLBACK(guarded))
        return ctypes.cast(kept, ctypes.c_void_p).value or 0

    def library(self, query: int, version: int, *_: int) -> int:
        """The executable's own description of itself, with callbacks for its functions."""
        library = self._guest.call(query, version, self._environment, 0)
        count, table = _read(_EXPORTS, library)
        functions = (ctypes.c_uint64 * count).from_address(table)
        functions[:] = [self.callback(partial(self._dispatch, f), failure=1) for f in functions]
        return library

    def _dispatch(self, function: int, _: int, dispatch: int, workgroup: int) -> int:
        """The call for the first workgroup runs them all."""
        x, y, z, _, _, _, local_bytes = _read(_WORKGROUP, workgroup)
        if x or y or z:
            return 0
        guest = self._guest
        *head, constants, pointers, lengths = _read(_DISPATCH, dispatch)
        words, grid, binding_count = head[3], head[4:7], head[8]
        table = struct.Struct(f"{binding_count}Q")
        bindings = list(zip(_read(table, pointers), _read(table, lengths), strict=True))
        # Constants and the like lie in IREE's own memory.
        copies = {
            b: guest.place(ctypes.string_at(*b), b[0]) for b in bindings if not guest.holds(b[0])
        }
        arrays = (
            ctypes.string_at(constants, 4 * words),
            table.pack(*(copies.get(binding, binding[0]) for binding in bindings)),
            ctypes.string_at(lengths, table.size),
        )
        state = guest.place(_DISPATCH.pack(*head, *map(guest.place, arrays)))
        local = guest.place(bytes(local_bytes)), local_bytes
        groups = [_WORKGROUP.pack(*at, 0, 0, *local) for at in itertools.product(*map(range, grid))]
        places = state, guest.place(b"".join(groups)), len(groups), _WORKGROUP.size
        failed = guest.call(function, self._environment, *places)
        for (address, size), copy in copies.items():
            ctypes.memmove(address, copy, size)
        return failed & 0xFFFF_FFFF
