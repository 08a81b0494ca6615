"""Drivers for the compilers that pip installs: zig's clang, NVRTC and iree-compile.

Each kind of device has a module here, with `PACKAGES`, `iree_flags` and, if it has microkernels,
`compile_kernel`.
"""

import importlib.metadata
import os
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from kernmill.errors import CompileError
from kernmill.targets import Target
from kernmill.targets.toolchain import cpu, cuda, hip, programs, spirv

_DEVICES: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda, "hip": hip}
_DEVICES |= {"vulkan": spirv, "metal": spirv}
PACKAGES = {
    device: ("torch", "torch-mlir", "iree-base-compiler", *module.PACKAGES)
    for device, module in _DEVICES.items()
}

_IREE_FLAGS = (
    "--iree-opt-level=O3",
    "--iree-hal-executable-object-search-path=.",
    # One straight line of launches per call, which is what a launch plan is read from.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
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
    """One microkernel's C++ as an object file (CPU), a cubin (CUDA) or a code object (HIP)."""
    return _DEVICES[target.device].compile_kernel(source, target)


def iree_compile(target: Target, source: Path, *arguments: str | Path) -> None:
    """The source is in a scratch folder, with the objects that it names.

    IREE hands a shell the paths for its linker without quotes, so they are all made relative.
    """
    from iree.compiler.tools.binaries import find_tool

    flags = [*_IREE_FLAGS, *_DEVICES[target.device].iree_flags(target)]
    if target.device == "cpu" and os.name == "posix":
        source.with_name("iree-lld").symlink_to(find_tool("iree-lld"))
        flags.append("--iree-llvmcpu-embedded-linker-path=./iree-lld")
    command = find_tool("iree-compile"), *flags, source, *arguments
    programs.run("iree-compile", *command, cwd=source.parent, env=os.environ | {"TMPDIR": "."})
