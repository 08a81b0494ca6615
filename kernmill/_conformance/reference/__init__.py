"""The ops in float64 NumPy, written apart from their specs, one row at a time."""

from kernmill._conformance import families

globals().update(families.names(__name__))
