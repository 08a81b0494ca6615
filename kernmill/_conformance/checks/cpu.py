"""Holds a CPU's products and attention to their instructions, and looks for spilled registers."""

import io
import re
import zipfile
from collections.abc import Iterator

from kernmill._conformance.checks._cpu_code import functions
from kernmill._conformance.runner import Mismatch
from kernmill.runtime.artifact.archive import Artifact
from kernmill.targets import Target

# By `isa`, and then by the operands' type. Any other type is widened to f32.
_ON_VECTORS = {
    "avx2": {"f32": "vfmadd", "i8": "vpdpbusd"},
    "avx512": {"f32": "vfmadd", "i8": "vpdpbusd", "bf16": "vdpbf16ps"},
    "neon": {"f32": "fmla", "i8": "sdot", "bf16": "bfdot"},
}
_IN_PAIRS = {"i8": "vpmaddubsw", "i16": "vpmaddwd"}  # x86 without VNNI.
_ON_MATRICES = {
    "avx512": {"i8": "tdpbsud", "bf16": "tdpbf16ps"},
    "neon": {"i8": "usmmla", "bf16": "bfmmla"},
}
_MULTIPLYING = re.compile(r"(gemm_cpu_gemm|attention_cpu_flash|attention_cpu_x_split)_[0-9a-f]{10}")
_SHORT_OF_REGISTERS = "avx2"  # With 16, some of its loops are fastest when they spill.


def instructions(artifact: Artifact, entry: str, target: Target) -> tuple[str, ...] | None:
    """No loop of the claimed instruction may spill. Where that is excused, the results say so."""
    if target.device != "cpu":
        return None
    found = (name for kernel in kernels(artifact, target) for name in inspect(*kernel, target))
    return tuple(dict.fromkeys(found))


def kernels(artifact: Artifact, target: Target) -> Iterator[tuple[str, bytes]]:
    """For each tuned kernel that multiplies, the instruction that it claims, and its object."""
    with zipfile.ZipFile(io.BytesIO(artifact.data)) as archive:
        for path in archive.namelist() if target.isa in _ON_VECTORS else ():
            stem, _, suffix = path.rpartition(".")
            if suffix == "cc" and _MULTIPLYING.fullmatch(stem.removeprefix("kernmill/")):
                yield _claim(archive.read(path).decode(), target), archive.read(f"{stem}.o")


def inspect(claim: str, binary: bytes, target: Target) -> list[str]:
    found, parts = [claim], list(functions(binary))
    if not any(each.mnemonic.startswith(claim) for part in parts for each in part.code):
        raise Mismatch(f"the kernel's code has no {claim}")
    for function, loop in ((part, loop) for part in parts for loop in part.loops_of(claim)):
        if spills := function.spills(loop):
            if target.isa != _SHORT_OF_REGISTERS:
                first = f"{spills[0].mnemonic} {spills[0].operands}"
                raise Mismatch(f"{function.name} spills in its loop of {claim}: {first}")
            found.append("(spills)")
    return found


def _claim(source: str, target: Target) -> str:
    dtype = re.findall(r"using (?:X|Cached) = (\w+);", source)[0]
    if "using Matrices = " in source:
        return _ON_MATRICES[target.isa][dtype]
    if dtype == "i8" and "usdot" in target.instructions:
        return "usdot"
    if dtype in _IN_PAIRS and "i8" not in target.dot_products:
        return _IN_PAIRS[dtype]
    return _ON_VECTORS[target.isa][dtype if dtype in target.dot_products else "f32"]
