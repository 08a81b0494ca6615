"""GPU kernels hold the matrix instructions that they claim, and do not spill in inner loops."""

import re
from functools import lru_cache

from kernmill._conformance.checks import _gpu_listing
from kernmill._conformance.checks._loops import Instruction, inner_loops
from kernmill._conformance.runner import Mismatch
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import KernelLaunch
from kernmill.targets import Target

_LISTINGS = {"cuda": _gpu_listing.of_cubin, "hip": _gpu_listing.of_code_object}
_MATRIX = re.compile(r"[HIQO]G?MMA\b|v_(mfma|wmma|smfmac|swmmac)_")
# gfx90a reaches its stack by buffer instructions, which our kernels have no other use for.
_STACK = re.compile(r"LDL|STL|(scratch|buffer)_(load|store)")
# For each unit and type of operand, how its instructions begin.
_CLAIMS = {
    "mma": {"16-bit": "HMMA", "i8": "IMMA", "fp8": "QMMA", "fp4": "OMMA"},
    "wgmma": {"16-bit": "HGMMA", "i8": "IGMMA", "fp8": "QGMMA"},
    "mfma": {"16-bit": "v_mfma_f32.*(f16|x4f32)", "i8": "v_mfma_i32", "fp8": "v_mfma_f32.*fp?8"},
    "wmma": {"16-bit": "v_wmma_f32.*f16", "i8": "v_wmma_i32", "fp8": "v_wmma_f32.*fp8"},
}


def instructions(artifact: Artifact, entry: str, target: Target) -> tuple[str, ...] | None:
    if target.device not in _LISTINGS:
        return None
    signature, found = artifact.manifest.entries[entry], set[str]()
    assert signature.plan is not None
    is_tuned = all(choice.tier == "tuned" for choice in signature.choices)
    for step in signature.plan.steps:
        if isinstance(step, KernelLaunch) and step.image.startswith(f"kernmill/{step.kernel}."):
            source = artifact.member(f"kernmill/{step.kernel}.cc").decode()
            if (claimed := claim(step.kernel, source, target)) or is_tuned:
                found |= inspect(artifact.member(step.image), step.kernel, claimed, target)
    for choice in signature.choices:
        if _has_matrices(choice.kernel) and not found:
            raise Mismatch(f"{choice.kernel} serves {choice.call} without a matrix instruction")
    return tuple(sorted(found))


def _has_matrices(name: str) -> bool:
    return "mma" in name or "mfma" in name


def claim(kernel: str, source: str, target: Target) -> str | None:
    """A pattern for the instruction that a kernel's name and its type of operand promise."""
    if not _has_matrices(kernel):
        return None
    unit = next((unit for unit in ("mfma", "wmma") if unit in target.instructions), "mma")
    unit = "wgmma" if "wgmma" in kernel else unit
    declared = re.search(r"^using X = (i8|fp8);", source, re.M)
    operand = "fp4" if "mma_fp4<BLOCK>" in source else declared[1] if declared else "16-bit"
    if (unit, operand) == ("mma", "fp8") and "wgmma" in target.instructions:
        operand = "16-bit"  # Hopper has fp8 for wgmma alone, and widens that of mma.sync.
    return _CLAIMS[unit][operand]


@lru_cache(maxsize=256)
def inspect(image: bytes, kernel: str, claimed: str | None, target: Target) -> frozenset[str]:
    """A kernel's matrix instructions. Its inner loops are those around them, if it has any."""
    if not (code := _LISTINGS[target.device](image, kernel)):
        raise Mismatch(f"its machine code has no kernel {kernel}")
    found = frozenset(each.mnemonic for each in code if _MATRIX.match(each.mnemonic))
    if claimed and not any(re.match(claimed, mnemonic) for mnemonic in found):
        has = ", ".join(sorted(found)) or "no matrix instruction"
        raise Mismatch(f"{kernel} should multiply with {claimed}, and has {has}")

    def works(instruction: Instruction) -> bool:
        return not found or instruction.mnemonic in found

    for loop in inner_loops(code, works):
        if spills := [each for each in loop if _STACK.match(each.mnemonic)]:
            raise Mismatch(
                f"{kernel} spills: {len(spills)} of an inner loop's {len(loop)} instructions use"
                f" the stack, such as {spills[0].mnemonic} {spills[0].operands}"
            )
    return found
