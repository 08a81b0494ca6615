"""AMD GPUs."""

from kernmill.targets.target import Target

TARGETS: tuple[Target, ...] = ()
