"""The ops in float64 NumPy, written apart from their specs. Those of adapters have none."""

from kernmill._conformance import families

globals().update(families.names(__name__))
