"""CPUs: zig's clang for microkernels, and IREE's LLVM back end for the rest."""

import tempfile
from pathlib import Path

from kernmill.targets import Target
from kernmill.targets.toolchain import programs

PACKAGES = ("ziglang",)

# IREE's ELF loader has no libc, and cannot resolve calls through a PLT.
_CLANG_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffreestanding"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-math-errno", "-Wno-psabi"),
    *("-fno-asynchronous-unwind-tables", "-nostdinc", "--target=x86_64-unknown-none-elf"),
    "-mprefer-vector-width=512",  # Or clang would split vectors of 16 floats in two.
)


def compile_kernel(source: str, target: Target) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.cc"), Path(folder, "kernel.o")
        text.write_text(source)
        headers = programs.zig_home() / "lib" / "include"
        flags = (*_CLANG_FLAGS, f"-march={target.arch}", "-isystem", headers)
        programs.zig("clang", *flags, "-c", text, "-o", binary)
        return binary.read_bytes()


def iree_flags(target: Target) -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-triple=x86_64-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={target.arch}",
        "--iree-llvmcpu-debug-symbols=false",
    ]
