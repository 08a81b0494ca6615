"""Asks the processor and the system which instructions this process may use.

Names are those of /proc/cpuinfo. That file is not read: under an emulator it describes another
processor than the one that runs the process.
"""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from functools import cache

AMX = frozenset(["amx_tile", "amx_bf16", "amx_int8", "amx_fp16"])

# Functions of (eax, ecx, where to store the registers), in the System V convention.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; and after it ebx, ecx and edx
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex(
    "4989d0 89f1"  # mov r8, rdx; mov ecx, esi
    "0f01d0"  # xgetbv
    "418900 c3"  # mov [r8], eax; ret
)
_EAX, _EBX, _ECX, _EDX = range(4)
_OSXSAVE = 27
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000  # The registers that the system must save, in XCR0.
# By leaf, subleaf, register and those registers: the bit of each feature.
_X86 = {
    (1, 0, _ECX, 0): {"ssse3": 9, "sse4_2": 20, "movbe": 22, "popcnt": 23},
    (1, 0, _ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, _EBX, 0): {"bmi1": 3, "bmi2": 8},
    (7, 0, _EBX, _YMM): {"avx2": 5},
    (7, 0, _EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX, _ZMM): {"avx512_vnni": 11},
    (7, 1, _EAX, _YMM): {"avx_vnni": 4},
    (7, 1, _EAX, _ZMM): {"avx512_bf16": 5},
    (7, 0, _EDX, _TILES): {"amx_bf16": 22, "amx_tile": 24, "amx_int8": 25},
    (7, 1, _EAX, _TILES): {"amx_fp16": 21},
}

_HWCAP, _HWCAP2 = 16, 26
# By the machine and the entry of Linux's auxiliary vector.
_CAPABILITIES = {
    "aarch64": {
        _HWCAP: {"asimd": 1, "atomics": 8, "asimddp": 20},
        _HWCAP2: {"i8mm": 13, "bf16": 14},
    },
    "riscv64": {_HWCAP: {f"riscv_{letter}": ord(letter) - ord("a") for letter in "mafdc"}},
}
_SYSCTLS = {"atomics": "LSE", "asimddp": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def features() -> Iterator[str]:
    yield (name := machine())
    if name == "x86_64" and os.name == "posix":
        yield from _of_x86()
    elif name == "aarch64" and sys.platform == "darwin":
        yield "asimd"
        yield from (f for f, key in _SYSCTLS.items() if _sysctl(f"hw.optional.arm.FEAT_{key}"))
    elif sys.platform == "linux":
        for entry, bits in _CAPABILITIES.get(name, {}).items():
            yield from _set_in(_auxiliary(entry), bits)


@cache
def amx_permitted() -> bool:
    """Linux ends a process that uses tiles without asking. All threads and forks get the answer."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not _libc().syscall(
        arch_prctl, request_permission, tile_data
    )


def _set_in(word: int, bits: dict[str, int]) -> Iterator[str]:
    return (name for name, bit in bits.items() if word >> bit & 1)


def _of_x86() -> Iterator[str]:
    last_leaf = _execute(_CPUID, 0, 0)[_EAX]
    saved = _execute(_XGETBV, 0, 0)[_EAX] if _execute(_CPUID, 1, 0)[_ECX] >> _OSXSAVE & 1 else 0
    for (leaf, subleaf, register, state), bits in _X86.items():
        if leaf <= last_leaf and saved & state == state:  # Leaf 7 is zero past its last subleaf.
            yield from _set_in(_execute(_CPUID, leaf, subleaf)[register], bits)


def _execute(code: bytes, eax: int, ecx: int) -> list[int]:
    registers = (ctypes.c_uint32 * 4)()
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        page.write(code)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        # A system that forbids this runs no artifact either, but can still build them.
        if not _libc().mprotect(start, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            ctypes.cast(start, ctypes.CFUNCTYPE(None))(eax, ecx, registers)
    return list(registers)


def _auxiliary(entry: int) -> int:
    getauxval = _libc().getauxval
    getauxval.restype = ctypes.c_ulong
    return getauxval(ctypes.c_ulong(entry))


def _sysctl(name: str) -> int:
    """0 for a name that this macOS does not know."""
    value, size = ctypes.c_int32(), ctypes.c_size_t(4)
    arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    return 0 if _libc().sysctlbyname(name.encode(), *arguments) else value.value


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
