"""How adapters declare their arguments, checks of those, and errors that name them."""

import inspect
import numbers
import traceback
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_type_hints

import torch
from torch import Tensor

from kernmill.errors import ArgumentError, Error
from kernmill.runtime.dtypes import short_name

Out = Annotated[Tensor, "written"]  # What upstream's schemas call `Tensor!`.
_Function = TypeVar("_Function", bound=Callable[..., Any])

# What Python and torch raise at a misfit. Their subclasses, such as for a full GPU, mean more.
_MISFITS = {AttributeError, IndexError, OverflowError, RuntimeError, TypeError, ValueError}
_MISFITS |= {ZeroDivisionError}
_KINDS: dict[Any, tuple[Any, str]] = {
    Tensor: (Tensor, "a torch tensor"),
    Tensor | None: (Tensor | None, "a torch tensor or None"),
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
}


def torch_op(**facts: Any) -> Callable[[_Function], _Function]:
    """What torch.ops needs beyond an adapter's annotations. The keywords are `Adapter`'s fields."""

    def note(function: _Function) -> _Function:
        vars(function)["facts"] = facts
        return function

    return note


def ending_as(original: Callable[..., Any], after: str) -> Callable[[_Function], _Function]:
    """For an adapter whose `*rest` and `**named` are another's parameters after one of them."""

    def complete(function: _Function) -> _Function:
        own, theirs = inspect.signature(function), inspect.signature(original).parameters
        formals = [*own.parameters.values()][:-2] + [*theirs.values()][[*theirs].index(after) + 1 :]
        vars(function)["__signature__"] = own.replace(parameters=formals)
        function.__annotations__ = {formal.name: formal.annotation for formal in formals}
        return function

    return complete


def explain(why: Exception, name: str, function: Any, args: Any, kwargs: Any) -> None:
    """Raise an adapter's error as one of kernmill's that begins with its name, if it can be one.

    The ops check their arguments, but an adapter first takes views of its own, and trips if they
    are of another type or rank. Looking for the cause only then costs a good call nothing.
    """
    if isinstance(why, Error):
        raise type(why)(f"{name}: {str(why).removeprefix(f'{name}: ')}") from why.__cause__
    if cause := _cause(why, function, args, kwargs):
        raise ArgumentError(f"{name}: {cause}") from why


def _cause(why: Exception, function: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """None unless the arguments are to blame."""
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    for name, value in given.items():
        kind, wanted = _KINDS.get(get_type_hints(function)[name], (object, ""))
        if not isinstance(value, kind):
            return f"{name}: expected {wanted}, got {type(value).__name__}"
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(why.__traceback__))
    ours = (module for module in modules if module.startswith("kernmill."))
    if type(why) not in _MISFITS or not all(own.startswith("kernmill.compat.") for own in ours):
        return None
    listed = ", ".join(f"{name}={_shown(value)}" for name, value in given.items())
    return f"its arguments do not fit together ({why}): {listed}"


def _shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{short_name(value.dtype)}{list(value.shape)}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list) else repr(value)


def with_axes(name: str, tensor: Tensor, *axes: str) -> Tensor:
    if tensor.dim() != len(axes):
        raise ArgumentError(f"{name}: expected [{', '.join(axes)}], got {list(tensor.shape)}")
    return tensor


def view(name: str, tensor: Tensor, *shape: int) -> Tensor:
    """The same memory in another shape."""
    try:
        return tensor.view(shape)
    except RuntimeError:
        raise ArgumentError(
            f"{name}: expected a tensor that can be viewed as {list(shape)},"
            f" got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
        ) from None


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def per_row(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value, or one for each row of x, as a view [rows, 1]."""
    if values.numel() not in (1, len(x)):
        raise ArgumentError(f"{name}: expected 1 or {len(x)} values, got {list(values.shape)}")
    return values.reshape(-1, 1).expand(len(x), 1)


def check_isa(isa: str) -> None:
    if isa not in (known := ("amx", "vec", "vec16", "neon")):
        raise ArgumentError(f"isa: expected one of {', '.join(known)}, got {isa!r}")
