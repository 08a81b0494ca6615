"""64-bit Arm processors, the better ones first."""

from dataclasses import replace

from kernmill.targets.target import Target

_NEON = Target(
    "arm-neon",
    "cpu",
    arch="armv8-a+lse+dotprod",
    isa="neon",
    weight_layout="panel16.v1",
    features=("aarch64", "asimd", "atomics", "asimddp"),
    lanes=8,
    vector_registers=16,
    paired_registers=True,
    dot_products=("i8",),
    instructions=("sdot",),
)
_I8MM = replace(
    _NEON,
    name="arm-i8mm",
    arch=f"{_NEON.arch}+i8mm+bf16",
    features=(*_NEON.features, "i8mm", "bf16"),
    dot_products=("i8", "bf16"),
    matrix_products=("i8", "bf16"),
    instructions=("usdot", "usmmla", "bfdot", "bfmmla"),
)
TARGETS = (_I8MM, _NEON)
