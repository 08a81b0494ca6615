"""AMD GPUs: zig's clang for microkernels, and IREE's ROCm back end for the rest."""

import tempfile
from pathlib import Path

from kernmill.targets import Target
from kernmill.targets.toolchain import programs

PACKAGES = ("ziglang",)

# Nothing of ROCm is needed: kernels use clang's builtins in place of its headers and libraries.
_CLANG_FLAGS = (
    *("-x", "hip", "-std=c++17", "-O3", "-g0", "-w", "-fno-exceptions", "-fno-rtti", "-nostdinc"),
    *("--offload-device-only", "-nogpulib", "-nogpuinc", "-fuse-cuid=none"),
    *("-mcode-object-version=5", "-fno-strict-aliasing"),
    *("-mllvm", "-amdgpu-mfma-vgpr-form"),  # Accumulators stay in ordinary registers.
)


def compile_kernel(source: str, target: Target) -> bytes:
    """In three steps, because clang's own HIP pipeline looks for a linker that zig lacks."""
    with tempfile.TemporaryDirectory() as folder:
        text, assembly, relocatable, binary = (
            Path(folder, f"kernel.{suffix}") for suffix in ("cc", "s", "o", "hsaco")
        )
        text.write_text(source)
        chip = f"--offload-arch={target.arch}"
        programs.zig("clang", *_CLANG_FLAGS, chip, "-S", text, "-o", assembly)
        machine = "--target=amdgcn-amd-amdhsa", f"-mcpu={target.arch}"
        programs.zig("clang", *machine, "-c", assembly, "-o", relocatable)
        programs.zig("ld.lld", "-shared", "--no-undefined", relocatable, "-o", binary)
        return binary.read_bytes()


def iree_flags(target: Target) -> list[str]:
    return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.arch}"]
