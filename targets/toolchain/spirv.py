"""Vulkan and Metal: IREE's SPIR-V back end, which for Metal goes on to shader source."""

import re

from kernmill.targets import Target

PACKAGES = ()

_FORMATS = {"vulkan": "vulkan-spirv-fb", "metal": "metal-msl-fb"}
# The least that Vulkan promises, with narrow and wide types. Without subgroup operations the code
# does not depend on a card's subgroup size.
_LIMITS = (
    "compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none,"
    " subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64],"
    " max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384,"
    " max_workgroup_counts = [65535, 65535, 65535]"
)


def iree_flags(target: Target) -> list[str]:
    device, features = target.device, f"spirv:v{target.arch},cap:Shader"
    gpu = f'#iree_gpu.target<arch = "", features = "{features}", wgp = <{_LIMITS}>>'
    code = f'"{device}-spirv", "{_FORMATS[device]}", {{iree_codegen.target_info = {gpu}}}'
    spelled_out = f'#hal.device.target<"{device}", [#hal.executable.target<{code}>]>'
    return [
        f"--iree-hal-target-device={spelled_out}",
        "--iree-opt-level=O0",  # compiler/backend/spirv/dispatches.py has made the choices.
        "--iree-opt-strip-assertions",
        "--iree-input-demote-f64-to-f32=true",
        "--iree-metal-compile-to-metallib=false",  # That would need Xcode.
    ]


def without_read_only_marks(module: bytes, target: Target) -> bytes:
    """NVIDIA's driver takes a sum for constant if an input of its type is marked `NonWritable`.

    `module` is IREE's text once its executables are in SPIR-V's dialect.
    """
    return re.sub(rb"(?<=[{ ])non_writable, |(, |(?<={))non_writable(?=})", b"", module)
