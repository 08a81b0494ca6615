"""A GPU kernel's instructions, from nvdisasm or llvm-objdump."""

import importlib.util
import re
import shutil
from functools import cache
from pathlib import Path

from kernmill._conformance.checks import _tools
from kernmill._conformance.checks._loops import Instruction
from kernmill._conformance.runner import CannotRun

_SASS = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@\S+ +)?([A-Z][\w.]*)(.*);", re.M)
_SASS_LABEL = re.compile(r"^(\.L\w+):\n(?=(?:\S.*\n)*\s+/\*([0-9a-f]+)\*/)", re.M)
_AMD = re.compile(r"^\t(\w+)(.*?) *// ([0-9A-F]+):[^<\n]*(?:<\w+(?:\+(\w+))?>)?", re.M)


@cache
def _nvdisasm() -> str:
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations or () if package else ()
    from_pip = (str(file) for folder in folders for file in Path(folder).glob("*/bin/nvdisasm"))
    if found := next(from_pip, None) or shutil.which("nvdisasm"):
        return found
    raise CannotRun("nvdisasm is not installed: pip has it as nvidia-cuda-nvdisasm")


def of_cubin(cubin: bytes, kernel: str) -> list[Instruction]:
    text = _tools.output(_nvdisasm(), "--print-code", "--no-dataflow", of=cubin)
    text = text.partition(f"\n.text.{kernel}:")[2].partition(".section")[0]
    labels = {label: int(address, 16) for label, address in _SASS_LABEL.findall(text)}
    code = []
    for address, guard, mnemonic, operands in _SASS.findall(text):
        kind, label = mnemonic.partition(".")[0], re.search(r"`\((\S+)\)", operands)
        target = labels[label[1]] if kind == "BRA" and label else None
        always = not guard and "," not in operands  # BRA may have its condition as an operand.
        ends = always and kind in ("BRA", "EXIT", "RET")
        code.append(Instruction(int(address, 16), mnemonic, operands.strip(), target, not ends))
    return code


def of_code_object(image: bytes, kernel: str) -> list[Instruction]:
    objdump = _tools.llvm("objdump")
    try:
        text = _tools.output(objdump, f"--disassemble-symbols={kernel}", of=image)
    except CannotRun:
        raise CannotRun(f"{Path(objdump).name} does not know this chip: install a newer") from None
    lines, code = _AMD.findall(text), []
    for mnemonic, operands, address, offset in lines:
        branches = mnemonic.startswith(("s_branch", "s_cbranch"))
        target = int(lines[0][2], 16) + int(offset or "0", 16) if branches else None
        ends = mnemonic in ("s_branch", "s_endpgm")
        code.append(Instruction(int(address, 16), mnemonic, operands.strip(), target, not ends))
    return code
