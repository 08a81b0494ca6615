"""How busy llvm-mca finds the dot units in the GEMM loop of the CPU tiers that have no timings.

    python -m benchmarks.cpu.dot_units [--mca llvm-mca-19] [--target x86-avx512,arm-neon]

Busy is the cycles that a loop's dot instructions would take alone, over the cycles of the whole
loop. All its loads hit L1, and decoding, scaling and storing lie outside it. Exits with 1 if a loop
is below 75%.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import kernmill as km
from kernmill._conformance.checks import _tools, cpu
from kernmill._conformance.checks._cpu_code import functions
from kernmill._conformance.checks._loops import Instruction
from kernmill.runtime.artifact.archive import read_library
from kernmill.targets import TARGETS, Target

_MANY_ROWS = re.compile(r"microkernel|IntegerDots<true>")
GOAL = 0.75
MODELS = {
    "x86-amx": ("sapphirerapids",),
    "x86-avx512": ("sapphirerapids", "znver4"),
    "arm-i8mm": ("neoverse-v1", "neoverse-v2"),
    "arm-neon": ("neoverse-n1",),
}
_INT8 = 'act_quant = "int8"\nweight = { shape = [4096, 4096], '
PRODUCTS = {
    "bf16": 'weight = "bf16[4096, 4096]"',
    "int8": _INT8 + 'format = "int8" }',
    "int4": _INT8 + 'format = "int4", group = 128 }',
}
_ITERATIONS = 200
_UNMODELLED = 100  # The latency that LLVM gives an instruction that it knows nothing about.


class Estimate(NamedTuple):
    dots: int
    cycles: float
    busy: float | None  # None if the model does not know the instruction.


def gemm_loop(target: Target, product: str) -> tuple[str, Sequence[Instruction]]:
    """The instruction and the loop that multiply a full block of many rows."""
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.toml")
        spec.write_text(f'[kernels.y]\nop = "linear"\nx = "bf16[512, 4096]"\n{PRODUCTS[product]}\n')
        km.compile(spec, targets=[target.name], out=folder)
        [(claim, binary)] = cpu.kernels(read_library(Path(folder))[0], target)
    parts = functions(binary)
    loops = [x for part in parts if _MANY_ROWS.search(part.name) for x in part.loops_of(claim)]
    return claim, max(loops, key=lambda loop: sum(i.mnemonic.startswith(claim) for i in loop))


def estimate(
    mca: str, claim: str, loop: Sequence[Instruction], target: Target, model: str
) -> Estimate:
    lines = (f"{i.mnemonic} {i.operands}" for i in loop if i.target is None)
    options = f"-mtriple={target.features[0]}", f"-mcpu={model}", f"-iterations={_ITERATIONS}"
    report = _tools.output(mca, *options, "-json", of="\n".join(lines).encode())
    [region] = json.loads(report)["CodeRegions"]
    facts = zip(
        region["Instructions"], region["InstructionInfoView"]["InstructionList"], strict=True
    )
    dots = [fact for text, fact in facts if text.startswith(claim)]
    cycles = region["SummaryView"]["TotalCycles"] / _ITERATIONS
    is_modelled = all(fact["Latency"] < _UNMODELLED for fact in dots)
    busy = sum(fact["RThroughput"] for fact in dots) / cycles
    return Estimate(len(dots), cycles, busy if is_modelled else None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", help="the llvm-mca to run; by default the newest")
    parser.add_argument("--target", default=",".join(MODELS))
    options = parser.parse_args()
    print(mca := options.mca or _tools.llvm("mca"))
    print("\n| Target | Weight | Loop | Model | Cycles | Busy |\n|---|---|---|---|---|---|")
    missed = False
    for target in (TARGETS[name] for name in options.target.split(",")):
        for product in PRODUCTS:
            claim, loop = gemm_loop(target, product)
            for model in MODELS[target.name]:
                dots, cycles, busy = estimate(mca, claim, loop, target, model)
                figures = "- | not modelled" if busy is None else f"{cycles:.1f} | {busy:.0%}"
                what = f"{dots} `{claim}` in {len(loop)}"
                print(f"| `{target.name}` | {product} | {what} | {model} | {figures} |", flush=True)
                missed |= busy is not None and busy < GOAL
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
