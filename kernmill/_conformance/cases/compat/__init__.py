"""The cases of the ops that only engines' adapters call."""

from typing import Any

import torch

from kernmill._conformance.cases.common import Args
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.specs.spec import OPS, Inference, instantiate


def unwritten(op: str, index: str = "i32", **sizes: int) -> Args:
    """The tensors that an op must be given to write to, full of a number that it never writes."""
    spec, known = OPS[op], Inference({}, sizes, {"index": index})
    kinds: dict[str, Any] = {
        n: instantiate(spec.types[n], known) for n in spec.writes if not spec.is_optional(n)
    }
    return {n: torch.full(k.shape, -7, dtype=torch_dtype(k.dtype)) for n, k in kinds.items()}
