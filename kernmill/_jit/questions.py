"""A traced function's questions about its tensors, answered for the real ones.

A stand-in is a fake tensor that does not require grad, whatever it stands for.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from kernmill._jit.state import is_followed
from kernmill.errors import UnsupportedError

_HISTORY = "requires_grad", "grad", "grad_fn", "is_leaf"
_real: dict[int, tuple[Tensor, Any]] = {}  # By a stand-in's id. Traces take turns.


class Questions(TorchFunctionMode):
    """Its attributes say what the function has asked, and so what its trace depends on."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = leaves
        self.about_grad = False
        self.about_result = False  # Whether a tensor that it has computed requires grad.

    @contextmanager
    def about(self, stand_ins: Sequence[Any]) -> Iterator[None]:
        pairs = zip(stand_ins, self._leaves, strict=True)
        _real.update({id(s): (s, leaf) for s, leaf in pairs if isinstance(leaf, Tensor | float)})
        try:
            with self:
                yield
        finally:
            _real.clear()
            self._leaves = ()  # torch's tracer leaves cycles that lead here.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        is_read = name in _HISTORY and func.__name__ == "__get__"
        if is_read and is_followed(sys._getframe(1).f_globals):
            if name != "requires_grad":
                raise UnsupportedError(f"a compiled function cannot read a tensor's {name}")
            self.about_grad = True
            self.about_result |= isinstance(real := _stood_for(args[0]), FakeTensor)
            with torch._C.DisableTorchFunction():
                return real.requires_grad
        result = func(*args, **(kwargs or {}))
        if _is_arithmetic_of_floats(func, args, result):
            _real[id(result)] = result, 0.0
        return result


def _stood_for(value: Any) -> Any:
    return _real.get(id(value), (value, value))[1]


def _is_arithmetic_of_floats(func: Any, args: Sequence[Any], result: Any) -> bool:
    is_operator = getattr(func, "__qualname__", "").startswith("Tensor")
    are_numbers = all(isinstance(_stood_for(arg), int | float) for arg in args)
    return is_operator and are_numbers and isinstance(result, Tensor) and result.is_floating_point()


def _isinstance(value: Any, kinds: Any, /) -> bool:
    asker = sys._getframe(1)
    is_answered = asker.f_code is torch.is_tensor.__code__ or is_followed(asker.f_globals)
    return isinstance(_stood_for(value) if is_answered else value, kinds)


class _LikeType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_LikeType):
    def __new__(cls, first: Any, /, *rest: Any, **keywords: Any) -> Any:
        kind = type(first, *rest, **keywords) if rest else type(_stood_for(first))
        return Tensor if kind is FakeTensor else kind


SHADOWS = {"isinstance": _isinstance, "type": _Type}  # Among the globals of traced code.
