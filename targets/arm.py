"""64-bit Arm processors, the better ones first."""

from kernmill.targets.target import Target

_DOTPROD = ("aarch64", "asimd", "atomics", "asimddp")

TARGETS = (
    Target(
        "arm-i8mm",
        "cpu",
        arch="armv8-a+lse+dotprod+i8mm+bf16",
        isa="neon",
        weight_layout="panel16.v1",
        features=(*_DOTPROD, "i8mm", "bf16"),
        lanes=8,
        vector_registers=16,
        paired_registers=True,
        dot_products=("i8", "bf16"),
        matrix_products=("i8", "bf16"),
        instructions=("usdot", "usmmla", "bfdot", "bfmmla"),
    ),
    Target(
        "arm-neon",
        "cpu",
        arch="armv8-a+lse+dotprod",
        isa="neon",
        weight_layout="panel16.v1",
        features=_DOTPROD,
        lanes=8,
        vector_registers=16,
        paired_registers=True,
        dot_products=("i8",),
        instructions=("sdot",),
    ),
)
