"""A trace in the caller's grad mode. No stand-in requires grad, so the same ops are recorded."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class GradMode(TorchFunctionMode):
    """Keeps changes of the mode out of the trace, and sees whether any op runs with grad."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.is_used = False

    def __enter__(self) -> Self:
        _switch(self._enabled)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        _switch(False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled:
            return _switch(*args)
        result = func(*args, **(kwargs or {}))
        is_op = result is None or isinstance(result, Tensor | tuple | list)
        self.is_used |= is_op and not isinstance(result, torch.Size) and torch.is_grad_enabled()
        return result


def _switch(enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)
