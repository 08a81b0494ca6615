"""Drivers for the compilers that pip installs: zig's clang, NVRTC and iree-compile."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

from kernmill.errors import CompileError
from kernmill.targets import Target

PACKAGES = {
    "cpu": ("torch", "torch-mlir", "iree-base-compiler", "ziglang"),
    "cuda": ("torch", "torch-mlir", "iree-base-compiler", "cuda-bindings", "nvidia-cuda-nvrtc"),
}

# IREE's ELF loader has no libc, and cannot resolve calls through a PLT.
_CLANG_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffreestanding"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-math-errno", "-Wno-psabi"),
    *("-fno-asynchronous-unwind-tables", "-nostdinc", "--target=x86_64-unknown-none-elf"),
    "-mprefer-vector-width=512",  # Or clang would split vectors of 16 floats in two.
)


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(target: Target) -> dict[str, str]:
    """The version of each tool that the target needs. Raises if one is not installed."""
    found = {package: version(package) for package in PACKAGES[target.device]}
    if missing := [package for package, number in found.items() if number is None]:
        raise CompileError(
            f"building for {target.name} needs {', '.join(missing)}: install kernmill with its"
            " dependencies, or fill the cache on another machine with kernmill.precompile"
        )
    return {package: str(number) for package, number in found.items()}


@lru_cache(maxsize=256)
def compile_kernel(source: str, target: Target) -> bytes:
    """One microkernel's C++ as an object file (CPU) or a cubin (CUDA)."""
    return _nvrtc(source, target) if target.device == "cuda" else _clang(source, target)


def iree_compile(target: Target, *arguments: str | Path) -> None:
    flags = [
        "--iree-opt-level=O3",
        # One straight line of launches per call, which is what a launch plan is read from.
        "--iree-hal-indirect-command-buffers=false",
        "--iree-hal-memoization=false",
    ]
    if target.device == "cpu":
        flags += [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-triple=x86_64-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={target.arch}",
            "--iree-llvmcpu-debug-symbols=false",
        ]
    from iree.compiler.tools.binaries import find_tool

    _run("iree-compile", find_tool("iree-compile"), *flags, *arguments)


def _run(tool: str, *command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(f"{tool} failed with status {done.returncode}:\n{done.stderr[:4000]}")


def _clang(source: str, target: Target) -> bytes:
    package = importlib.util.find_spec("ziglang")
    assert package is not None and package.origin is not None
    home = Path(package.origin).parent
    zig = home / ("zig.exe" if sys.platform == "win32" else "zig")
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.cc"), Path(folder, "kernel.o")
        text.write_text(source)
        flags = (*_CLANG_FLAGS, f"-march={target.arch}", "-isystem", home / "lib" / "include")
        _run("clang", zig, "clang", *flags, "-c", text, "-o", binary)
        return binary.read_bytes()


def _nvrtc(source: str, target: Target) -> bytes:
    """Machine code rather than PTX, which a driver older than NVRTC would refuse."""
    from cuda.bindings import nvrtc

    options = [
        f"--gpu-architecture={target.arch}".encode(),
        b"-std=c++17",
        b"-default-device",
        b"-w",
    ]
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except RuntimeError as why:  # The bindings look for the library at their first call.
        raise CompileError(f"NVRTC cannot be loaded: {why}") from None
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC failed:\n{log[:-1].decode()[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
