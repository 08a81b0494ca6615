# mypy: ignore-errors
"""A layer's residual sum."""

import numpy as np


def _add_branch(x, branch, gate=None, scale=1.0):
    return x + branch * scale / (1 if gate is None else 1 + np.exp(-gate))
