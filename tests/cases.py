"""An alias."""

from kernmill._conformance.cases import *  # noqa: F403
