"""An alias."""

from kernmill._conformance.reference import *  # noqa: F403
