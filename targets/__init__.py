"""The machines that kernmill builds for, as data."""

from kernmill.errors import SpecError, UnsupportedError, _unknown
from kernmill.targets import amd, arm, nvidia, portable, riscv, x86
from kernmill.targets.target import Target as Target

TARGETS = {
    target.name: target
    for family in (x86, arm, riscv, nvidia, amd, portable)
    for target in family.TARGETS
}

_PLANNED = (
    *("x86-amx", "arm-neon", "arm-i8mm", "riscv64", "vulkan", "metal"),
    *(f"cuda-sm{n}" for n in (80, 86, 87, 89, 100, 103, 110, 120, 121)),
    *(f"hip-gfx{n}" for n in ("90a", 942, 950, 1100, 1103, 1151, 1201)),
)
REFUSED = {
    **{name: "this release has no back end for it" for name in _PLANNED if name not in TARGETS},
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
