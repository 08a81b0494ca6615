"""CPUs: zig's clang for microkernels, and IREE's LLVM back end for the rest."""

import re
import tempfile
from pathlib import Path

from kernmill.errors import CompileError
from kernmill.targets import Target
from kernmill.targets.toolchain import programs

PACKAGES = ("ziglang",)

# IREE's ELF loader has no libc, and cannot resolve calls through a PLT.
_CLANG_FLAGS = (
    *("-x", "c++", "-std=c++17", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffreestanding"),
    *("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-math-errno", "-Wno-psabi"),
    *("-fno-asynchronous-unwind-tables", "-nostdinc"),
)
# By machine, which is a target's first feature.
_MACHINE_FLAGS: dict[str, tuple[str, ...]] = {
    "x86_64": ("-mprefer-vector-width=512",),  # Or clang would split vectors of 16 floats in two.
    "aarch64": (
        *("-mno-outline-atomics", "-mtune=neoverse-n1"),
        "-ffixed-x18",  # macOS and Windows overwrite it at any time.
        *("-mllvm", "-enable-misched=false"),  # It moves loads up until accumulators spill.
    ),
    "riscv64": ("-mabi=lp64d", "-mno-relax"),
}
_DISPATCH = re.compile(rb"llvm\.func @\S+\(%arg0: .*\) -> i32 .*\{\n")
# By machine: LLVM's dialect for the default floating-point mode.
_KEEP_SUBNORMALS = {
    "x86_64": """
        %one = llvm.mlir.constant(1 : i32) : i32
        %mode = llvm.mlir.constant(0x1f80 : i32) : i32
        %slot = llvm.alloca %one x i32 : (i32) -> !llvm.ptr
        llvm.store %mode, %slot : i32, !llvm.ptr
        llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%slot) : (!llvm.ptr) -> ()
    """,
    "aarch64": """
        %mode = llvm.mlir.constant(0 : i64) : i64
        llvm.call_intrinsic "llvm.aarch64.set.fpcr"(%mode) : (i64) -> ()
    """,
    "riscv64": "",  # It has no other.
}


def compile_kernel(source: str, target: Target) -> bytes:
    machine = target.features[0]
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.cc"), Path(folder, "kernel.o")
        text.write_text(source)
        headers = programs.zig_home() / "lib" / "include"
        flags = *_CLANG_FLAGS, *_MACHINE_FLAGS[machine], "-isystem", str(headers)
        processor = f"--target={machine}-unknown-none-elf", f"-march={target.arch}"
        programs.zig("clang", *processor, *flags, "-c", text, "-o", binary)
        return binary.read_bytes()


def iree_flags(target: Target) -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={target.features[0]}-unknown-unknown-eabi-elf",
        *(f"--iree-llvmcpu-target-{option}" for option in _processor(target)),
        "--iree-llvmcpu-debug-symbols=false",
    ]


def keeping_subnormals(module: bytes, target: Target) -> bytes:
    """IREE's runtime has the CPU flush them to zero. Here each dispatch first turns that off.

    `module` is IREE's text once its executables are in LLVM's dialect.
    """
    prologue = _KEEP_SUBNORMALS[target.features[0]].encode()
    module, changed = _DISPATCH.subn(lambda opening: opening[0] + prologue, module)
    if changed != (exported := module.count(b"hal.executable.export ")):
        raise CompileError(
            f"found {changed} of the {exported} functions that IREE dispatches, so the others would"
            " flush subnormal numbers: install the iree-base-compiler that kernmill asks for"
        )
    return module


def _processor(target: Target) -> list[str]:
    match target.features[0]:
        case "aarch64":
            extensions = "neon", "reserve-x18", *target.arch.split("+")[1:]
            return ["cpu=generic", f"cpu-features=+{',+'.join(extensions)}"]
        case "riscv64":
            letters = target.arch.removeprefix("rv64i")
            return ["cpu=generic-rv64", f"cpu-features=+{',+'.join(letters)}", "abi=lp64d"]
    return [f"cpu={target.arch}"]
