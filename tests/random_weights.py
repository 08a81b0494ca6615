"""An alias."""

from kernmill._conformance.random_weights import *  # noqa: F403
