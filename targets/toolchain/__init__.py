"""Drivers for the compilers that pip installs: zig's clang, NVRTC and iree-compile.

Each kind of device has a module here, with `PACKAGES`, `iree_flags` and, if it has microkernels,
`compile_kernel`.
"""

import importlib.metadata
import inspect
import io
import os
import tempfile
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

from kernmill.errors import CompileError
from kernmill.targets import Target
from kernmill.targets.toolchain import cpu, cuda, hip, object_cache, programs, spirv

_DEVICES: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda, "hip": hip}
_DEVICES |= {"vulkan": spirv, "metal": spirv}
PACKAGES = {
    device: ("torch", "torch-mlir", "iree-base-compiler", *module.PACKAGES)
    for device, module in _DEVICES.items()
}
# A driver's text holds its flags and its steps. It is read as it is imported, so the two agree.
_DRIVERS = {device: inspect.getsource(module) for device, module in _DEVICES.items()}

_IREE_FLAGS = (
    "--iree-opt-level=O3",
    "--iree-dispatch-creation-enable-aggressive-fusion=false",  # Its dispatches outgrow the stack.
    # Long sums are kept in f64. A constant stays a computation, and is never built in as data.
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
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


def compile_kernel(source: str, target: Target) -> bytes:
    """One microkernel's C++ as an object file (CPU), a cubin (CUDA) or a code object (HIP)."""
    driver = _DEVICES[target.device]
    tools = {package: version(package) for package in driver.PACKAGES}
    inputs = source, _DRIVERS[target.device], target.arch, target.features, tools
    return object_cache.fetch("kernel", inputs, partial(driver.compile_kernel, source, target))


def iree_compile(target: Target, files: Mapping[str, bytes], *arguments: str) -> dict[str, bytes]:
    """Runs it in a folder that holds `files`, and returns the files that it writes there."""
    command = [*_IREE_FLAGS, *_DEVICES[target.device].iree_flags(target), *arguments]
    inputs = sorted(files.items()), command, version("iree-base-compiler")
    written = object_cache.fetch("iree", inputs, partial(_run_iree, target, files, command))
    with zipfile.ZipFile(io.BytesIO(written)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _run_iree(target: Target, files: Mapping[str, bytes], command: list[str]) -> bytes:
    """Every path is relative: IREE stores them, and hands them to a shell without quotes."""
    from iree.compiler.tools.binaries import find_tool

    with tempfile.TemporaryDirectory() as name:
        folder, written = Path(name), io.BytesIO()
        for file, data in files.items():
            (folder / file).write_bytes(data)
        if target.device == "cpu" and os.name == "posix":
            (folder / "iree-lld").symlink_to(find_tool("iree-lld"))
            command = [*command, "--iree-llvmcpu-embedded-linker-path=./iree-lld"]
        given, settings = set(folder.iterdir()), os.environ | {"TMPDIR": "."}
        programs.run("iree-compile", find_tool("iree-compile"), *command, cwd=folder, env=settings)
        with zipfile.ZipFile(written, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(set(folder.iterdir()) - given):
                archive.writestr(path.name, path.read_bytes())
        return written.getvalue()
