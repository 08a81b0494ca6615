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

from kernmill._conformance.runners.qemu import elf
from kernmill._conformance.runners.qemu.guest import Guest, linked
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import host

_IREE_NAMES = {"x86_64": b"x86_64", "aarch64": b"arm_64", "riscv64": b"riscv_64"}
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

_EXPORTS = struct.Struct("24x I Q")  # Of a library: their count, and their table.
_DISPATCH = struct.Struct("IIHH IIHBB QQQ")
_WORKGROUP = struct.Struct("IIHH I QI 4x")


@contextmanager
def forwarded(artifact: Artifact, guest: Guest) -> Iterator[Artifact]:
    """The artifact with stand-ins for its executables. Raises what went wrong in their calls."""
    here, forwarder = host.cpu_target(), _Forwarder(guest)
    stand_in = linked(_STAND_IN, here, *_SMALL_LIBRARY)
    theirs, ours = _format(artifact.manifest.features[0]), _format(here.features[0])
    data = _replaced(artifact.data, theirs, ours)
    with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
        for code in (archive.read(name) for name in archive.namelist() if name.endswith(".so")):
            query = forwarder.callback(partial(forwarder.library, elf.load(code, guest)[_QUERY]))
            data = _replaced(data, code, _replaced(stand_in, _MARK, struct.pack("Q", query)))
    try:
        yield Artifact(artifact.manifest, data)
    finally:
        if forwarder.error:
            raise forwarder.error from None


def _format(machine: str) -> bytes:
    """Its name as the bytecode holds it, after its length."""
    name = b"embedded-elf-" + _IREE_NAMES[machine]
    return struct.pack("I", len(name)) + name


def _replaced(data: bytes, old: bytes, new: bytes) -> bytes:
    assert len(new) <= len(old)
    return data.replace(old, new.ljust(len(old), b"\0"))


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
        outside = (binding for binding in bindings if not guest.holds(binding[0]))  # Constants.
        copies = {(at, size): guest.place(ctypes.string_at(at, size), at) for at, size in outside}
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
