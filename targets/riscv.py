"""64-bit RISC-V processors."""

from kernmill.targets.target import Target

TARGETS = (
    Target(
        "riscv64",
        "cpu",
        arch="rv64imafdc",
        isa="generic",
        weight_layout="panel16.v1",
        features=("riscv64", *(f"riscv_{letter}" for letter in "mafdc")),
        lanes=8,
        vector_registers=8,
    ),
)
