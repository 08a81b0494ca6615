"""The machines that kernmill builds for, as data."""

from dataclasses import dataclass
from typing import Literal

from kernmill.errors import SpecError, UnsupportedError, _unknown


@dataclass(frozen=True)
class Target:
    name: str
    device: Literal["cpu", "cuda"]
    arch: str  # The compiler's name for it.
    isa: str  # The file of primitives in templates/isa/.
    weight_layout: str
    features: tuple[str, ...]  # What a host must have to run its artifacts.
    lanes: int = 0  # CPUs: the floats in the widest vector.
    vector_registers: int = 0  # CPUs: how many such vectors fit in registers.
    dot_products: tuple[str, ...] = ()  # CPUs: the dtypes that a lane can sum products of.
    processors: int = 0  # GPUs: the multiprocessors that a grid should fill.
    shared_bytes: int = 0  # GPUs: the most shared memory that one block can have.


_X86_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "popcnt", "sse4_2", "ssse3")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Within a device, the better targets come first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "x86-avx512",
            "cpu",
            arch="cooperlake",  # The first with exactly these extensions.
            isa="avx512",
            weight_layout="panel16.v1",
            features=("x86_64", *_X86_V4, "avx512_vnni", "avx512_bf16"),
            lanes=16,
            vector_registers=32,
            dot_products=("i8", "bf16"),
        ),
        Target(
            "x86-avx512vnni",
            "cpu",
            arch="cascadelake",
            isa="avx512",
            weight_layout="panel16.v1",
            features=("x86_64", *_X86_V4, "avx512_vnni"),
            lanes=16,
            vector_registers=32,
            dot_products=("i8",),
        ),
        Target(
            "x86-avx2",
            "cpu",
            arch="x86-64-v3",
            isa="avx2",
            weight_layout="panel16.v1",
            features=("x86_64", *_X86_V3),
            lanes=8,
            vector_registers=16,
        ),
        Target(
            "x86-generic",
            "cpu",
            arch="x86-64",
            isa="generic",
            weight_layout="panel16.v1",
            features=("x86_64",),
            lanes=8,
            vector_registers=8,
        ),
        Target(
            "cuda-sm90",
            "cuda",
            arch="sm_90a",
            isa="cuda",
            weight_layout="mma16.v1",
            features=("sm_90",),
            processors=132,
            shared_bytes=227 * 1024,
        ),
    )
}

_PLANNED = (
    *("x86-amx", "arm-neon", "arm-i8mm", "riscv64", "vulkan", "metal"),
    *(f"cuda-sm{n}" for n in (80, 86, 87, 89, 100, 103, 110, 120, 121)),
    *(f"hip-gfx{n}" for n in ("90a", 942, 950, 1100, 1103, 1151, 1201)),
)
REFUSED = {
    **dict.fromkeys(_PLANNED, "this release has no back end for it"),
    **dict.fromkeys(("ppc64le", "powerpc", "tenstorrent"), "IREE has no back end for it"),
    **{f"cuda-sm{n}": "it has no bf16 tensor cores" for n in (60, 61, 70, 72, 75)},
}


def named(name: str) -> Target:
    """Look a target up. `sm_90` and `SM90` are read as `cuda-sm90`."""
    key = str(name).strip().lower().replace("sm_", "sm").replace("_", "-")
    key = f"cuda-{key}" if key.startswith("sm") else key
    if key in REFUSED:
        raise UnsupportedError(f"target {key} is not supported: {REFUSED[key]}")
    if key not in TARGETS:
        raise SpecError(_unknown("target", name, ["host", *TARGETS]))
    return TARGETS[key]
