"""GPU interfaces that run generated code alone."""

from kernmill.targets.target import Target

TARGETS: tuple[Target, ...] = ()
