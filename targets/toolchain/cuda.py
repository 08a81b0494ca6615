"""NVIDIA GPUs: NVRTC for microkernels, and IREE's CUDA back end for the rest."""

from importlib.metadata import distributions

from kernmill.errors import CompileError
from kernmill.targets import Target

_IS_CUDA_12 = next((each.version for each in distributions(name="cuda-bindings")), "")[:3] == "12."
PACKAGES = ("cuda-bindings", "nvidia-cuda-nvrtc-cu12" if _IS_CUDA_12 else "nvidia-cuda-nvrtc")


def compile_kernel(source: str, target: Target) -> bytes:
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
        if int(target.features[0].removeprefix("sm_")) not in nvrtc.nvrtcGetSupportedArchs()[1]:
            _, major, minor = nvrtc.nvrtcVersion()
            raise CompileError(
                f"NVRTC {major}.{minor} is older than {target.name}:"
                " install torch built for a later CUDA"
            )
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC failed:\n{log[:-1].decode()[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def iree_flags(target: Target) -> list[str]:
    return []  # The module names its own target: see templates/mlir/cuda_target.mlir.j2.
