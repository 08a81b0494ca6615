"""Makes the tensors that stand for float arguments promote as Python's floats do."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Floats(TorchFunctionMode):
    """An f32 without axes differs from a float only beside an f16 or bf16 that has none either."""

    def __init__(self, floats: Iterable[Tensor]) -> None:
        self._floats = set(floats)  # And what has been computed from them alone.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._floats or not isinstance(result, Tensor) or result.dtype != torch.float32:
            return result
        leaves = tree_leaves((args, kwargs))
        tensors = {leaf for leaf in leaves if isinstance(leaf, Tensor)}
        if tensors.isdisjoint(self._floats) or any(isinstance(x, torch.dtype) for x in leaves):
            return result
        if not (others := tensors - self._floats) and not result.dim():
            self._floats.add(result)
        dtypes = {tensor.dtype for tensor in others if tensor.is_floating_point()}
        return result.to(dtypes.pop()) if dtypes in ({torch.float16}, {torch.bfloat16}) else result
