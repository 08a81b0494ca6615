"""64-bit RISC-V processors."""

from kernmill.targets.target import Target

TARGETS: tuple[Target, ...] = ()
