"""A process under QEMU, and memory that it shares with this one at the same addresses."""

import ctypes
import mmap
import os
import resource
import select
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Self

from kernmill._conformance.runner import Mismatch
from kernmill.runtime.call.arrays import ALIGNMENT
from kernmill.targets import Target, toolchain
from kernmill.targets.toolchain import programs

_START, _ROOM = 1 << 37, 1 << 36  # Far from where Linux and QEMU put anything.
_PAGE = 1 << 16  # The largest that either process may have.
_MMAP, _FIXED = 222, 0x10
_PATIENCE = 600  # Seconds for one dispatch.

_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_void_p


@cache
def linked(source: str, target: Target, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        code, program = Path(folder, "code.o"), Path(folder, "program")
        code.write_bytes(toolchain.compile_kernel(source, target))
        programs.zig("ld.lld", *options, code, "-o", program)
        return program.read_bytes()


class Guest:
    """Runs guest.cc. It sees only what is placed, so a stray access ends it."""

    def __init__(self, target: Target, qemu: Sequence[str]) -> None:
        self._file, self._used = os.memfd_create("memory"), _PAGE
        os.ftruncate(self._file, _ROOM)
        size, access = ctypes.c_size_t(_ROOM), mmap.PROT_READ | mmap.PROT_WRITE
        shared = mmap.MAP_SHARED, self._file, ctypes.c_long(0)
        self.nowhere: int = _LIBC.mmap(ctypes.c_void_p(_START), size, access, *shared)
        source = resources.files(__package__).joinpath("guest.cc").read_text()
        with open(os.memfd_create("guest"), "wb") as program:
            program.write(linked(source, target))
            program.flush()
            self._process = subprocess.Popen(
                [*qemu, f"/proc/self/fd/{program.fileno()}"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(self._file, program.fileno()),
            )
        resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._process:
            self._process.kill()
        _LIBC.munmap(ctypes.c_void_p(self.nowhere), ctypes.c_size_t(_ROOM))
        os.close(self._file)

    def holds(self, address: int) -> bool:
        return 0 <= address - self.nowhere < self._used

    def place(self, data: bytes, like: int = 0, alignment: int = ALIGNMENT) -> int:
        """A copy, aligned like the address `like`, that ends as near an absent page as it can."""
        size = (len(data) + alignment) // _PAGE * _PAGE + _PAGE
        first, access = self.nowhere + self._used, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        mapping = first, size, access, mmap.MAP_SHARED | _FIXED, self._file, self._used
        if self._order(0, _MMAP, *mapping) != first:
            raise OSError(f"QEMU cannot map {size} bytes at {first:#x}")
        self._used += size + _PAGE
        address = (last := first + size - len(data)) - (last - like) % alignment
        ctypes.memmove(address, data, len(data))
        return address

    def call(self, function: int, a: int, b: int, c: int, times: int = 1, step: int = 0) -> int:
        """Each time, `c` is a step further."""
        return self._order(function, a, b, c, times, step, 0, 0)

    def _order(self, *words: int) -> int:
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        if process.poll() is None:
            process.stdin.write(struct.pack("8Q", *words))
        if not select.select([process.stdout], [], [], _PATIENCE)[0]:
            raise Mismatch(f"a dispatch did not end within {_PATIENCE} seconds")
        if answer := process.stdout.read(8):
            return int.from_bytes(answer, "little")
        code = process.wait()
        why = signal.Signals(-code).name if code < 0 else process.stderr.read().decode().strip()
        raise Mismatch(f"the process under QEMU ended: {why}")
