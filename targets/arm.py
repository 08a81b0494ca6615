"""64-bit Arm processors, the better ones first."""

from kernmill.targets.target import Target

TARGETS: tuple[Target, ...] = ()
