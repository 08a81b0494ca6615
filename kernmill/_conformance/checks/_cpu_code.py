"""Reads the machine code of x86 and Arm kernels."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernmill._conformance.checks import _tools
from kernmill._conformance.checks._loops import Instruction, inner_loops

_LINE = re.compile(r"(?m)^ *([0-9a-f]+):\s+(?:\{vex\}\s+)?(\S+)[ \t]*(.*?)(?: *(?:<|# |// ).*)?$")
_BRANCH = re.compile(r"j\w+|b(\.\w+)?|[ct]bn?z")
_NEVER_FALLS_THROUGH = ("jmp", "jmpq", "retq", "ud2", "b", "br", "ret", "brk")
_SETS_FRAME_POINTER = re.compile(r"%rsp, (%rbp)$|^(x29), sp\b")
_VECTOR_REGISTER = re.compile(r"%[xyzt]mm\d|\b[vqds]\d")


class Function(NamedTuple):
    name: str
    code: Sequence[Instruction]

    def loops_of(self, mnemonic: str | tuple[str, ...]) -> list[list[Instruction]]:
        """The innermost loops that hold an instruction whose name starts so."""
        return inner_loops(self.code, lambda each: each.mnemonic.startswith(mnemonic))

    def spills(self, loop: Sequence[Instruction]) -> list[Instruction]:
        """What moves a vector register to or from a fixed place on the stack, unlike an array's."""
        frames = (_SETS_FRAME_POINTER.search(each.operands) for each in self.code)
        bases = "|".join({"%rsp", "sp", *(found[1] or found[2] for found in frames if found)})
        slot = re.compile(rf"\(({bases})\)|\[({bases})(, #\S+)?\]")
        return [i for i in loop if slot.search(i.operands) and _VECTOR_REGISTER.search(i.operands)]


def functions(binary: bytes) -> Iterator[Function]:
    is_arm = binary[18] == 183  # The ELF header's machine.
    options = "-d", "-C", "--no-show-raw-insn", *["--mattr=+dotprod,+i8mm,+bf16"] * is_arm
    listing = _tools.output(_tools.llvm("objdump"), *options, of=binary)
    for label, text in re.findall(r"(?m)^\w+ <(.*)>:\n((?:.+\n)+)", listing):
        name = label.replace("(anonymous namespace)::", "").partition("(")[0]
        yield Function(name, [_instruction(*line) for line in _LINE.findall(text)])


def _instruction(address: str, mnemonic: str, operands: str) -> Instruction:
    goal = _BRANCH.fullmatch(mnemonic) and re.search(r"0x([0-9a-f]+)$", operands)
    target = int(goal[1], 16) if goal else None
    falls_through = mnemonic not in _NEVER_FALLS_THROUGH
    return Instruction(int(address, 16), mnemonic, operands, target, falls_through)
