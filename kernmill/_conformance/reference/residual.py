"""A layer's residual sum."""

import numpy as np

from kernmill._conformance.reference.common import Array


def _add_branch(x: Array, branch: Array, gate: Array = None, scale: float = 1.0) -> Array:
    return x + branch * scale / (1 if gate is None else 1 + np.exp(-gate))
