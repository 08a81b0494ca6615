"""Adds ops and microkernels from another package."""

from kernmill.extend._kernel import Launch, ceil_div, kernel, temporary
from kernmill.extend._op import op

__all__ = ["Launch", "ceil_div", "kernel", "op", "temporary"]
