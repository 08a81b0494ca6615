"""A parameter that cannot be written without its version saying so.

torch counts no write through `.data`, NumPy or DLPack. So the parameter, and each view that is
taken of it, becomes one of a subclass that closes those ways.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kernmill.errors import UnsupportedError

_DATA = vars(torch._C.TensorBase)["data"]
_is_alias_of = vars(torch._C)["_is_alias_of"]


def watch(weight: Tensor) -> None:
    if weight.is_inference():  # Which has no version.
        with torch.inference_mode(False):
            torch.utils.swap_tensors(weight, nn.Parameter(weight.clone(), weight.requires_grad))
    if type(weight) is nn.Parameter:
        weight.__class__ = _WatchedParameter


def stamp(weight: Tensor) -> tuple[object, ...]:
    """Changes with each write. A copy of a parameter is not watched yet, and has another."""
    with torch._C.DisableTorchFunctionSubclass():
        return type(weight), weight.data_ptr(), weight.is_inference() or weight._version


class _Watched(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.__deepcopy__, Tensor.__reduce_ex__):  # A copy is a plain tensor.
                args = args[0].as_subclass(Tensor), *args[1:]
            result = func(*args, **(kwargs or {}))
            if not torch.compiler.is_compiling() and args and isinstance(args[0], _Watched):
                for each in result if isinstance(result, tuple | list) else [result]:
                    _watch_alias(each, args[0])
            return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        torch.autograd.graph.increment_version(self)

    def __dlpack__(self, **_: Any) -> Any:
        raise UnsupportedError("a quantized head could not follow this embedding: export a clone")


class _WatchedParameter(nn.Parameter, _Watched):
    __torch_function__ = vars(_Watched)["__torch_function__"]


def _watch_alias(result: object, source: Tensor) -> None:
    if isinstance(result, np.ndarray) and isinstance(result.base, Tensor):
        result.flags.writeable = not _is_alias_of(result.base, source)
    elif type(result) is Tensor and _is_alias_of(result, source):
        result.__class__ = _Watched
