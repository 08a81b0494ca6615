"""The machines that kernmill builds for, as data."""

from kernmill.errors import SpecError, UnsupportedError, _unknown
from kernmill.targets import amd, arm, nvidia, riscv, spirv, x86
from kernmill.targets.target import Target as Target

TARGETS = {
    target.name: target
    for family in (x86, arm, riscv, nvidia, amd, spirv)
    for target in family.TARGETS
}

REFUSED = {
    **dict.fromkeys(("ppc64le", "powerpc", "tenstorrent"), "IREE has no back end for it"),
    **{f"cuda-sm{n}": "it has no bf16 tensor cores" for n in (60, 61, 70, 72, 75)},
}

# A GPU also goes by its maker's names for the chip, such as "sm90", "sm90a" and "gfx942".
_GPUS = [name for name in (*TARGETS, *REFUSED) if name.startswith(("cuda-", "hip-"))]
_SPELLINGS = {name.partition("-")[2]: name for name in _GPUS}
_SPELLINGS |= {TARGETS[name].arch.replace("_", ""): name for name in _GPUS if name in TARGETS}


def named(name: str) -> Target:
    """Look a target up. Case, spaces around it, and `_` for `-` make no difference."""
    key = str(name).strip().lower().replace("sm_", "sm").replace("_", "-")
    key = _SPELLINGS.get(key, key)
    if key in REFUSED:
        raise UnsupportedError(f"target {key} is not supported: {REFUSED[key]}")
    if key not in TARGETS:
        usable = {spelling: meant for spelling, meant in _SPELLINGS.items() if meant in TARGETS}
        raise SpecError(_unknown("target", name, ["host", *TARGETS], usable))
    return TARGETS[key]
