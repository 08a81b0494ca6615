"""The relative errors that results must stay under."""

from typing import Any, TypeAlias

import torch

from kernmill._conformance.measure import error as error
from kernmill._conformance.measure import exact as exact

Array: TypeAlias = Any  # NumPy's, of float64 or int64.

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# How far `act_quant` may move a product. Three bits of fraction round by 2.7e-2.
INT8_ACTIVATIONS, FP8_ACTIVATIONS = 2e-2, 4e-2
