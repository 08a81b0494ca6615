"""Kernels have no derivatives. So that none is taken for zero, differentiating a call raises.

This module needs torch, and is imported only once a torch tensor has been seen.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _any_requires_grad, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.utils._pytree import tree_leaves

from kernmill.errors import UnsupportedError
from kernmill.runtime.call.unrolled import Unrolled


def _refuse(name: str, *_: object) -> NoReturn:
    raise UnsupportedError(
        f"{name} has no gradient: kernmill is for inference. Call it under torch.no_grad(), or"
        " detach its arguments, to take its results for constants"
    )


_refuse_overwritten = partial(_refuse, "a kernel that wrote a tensor in place")

# An op, since torch.compile traces a backward pass ahead of time, even one that never runs.
_LIBRARY = torch.library.Library("kernmill_autograd", "DEF")
_LIBRARY.define("refuse(str name, Tensor gradient) -> Tensor")
_LIBRARY.impl("refuse", _refuse, "CompositeExplicitAutograd")
_LIBRARY.impl("refuse", lambda name, gradient: gradient.new_empty(()), "Meta")


class _NoGradient(torch.autograd.Function):
    """Becomes the history of `made`, which lies in a list so that autograd takes it for new."""

    @staticmethod
    def forward(ctx: Any, name: str, made: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.label, ctx.kinds = name, [(s.shape, s.dtype, s.device) for s in sources]
        if made[0] is sources[0]:
            ctx.mark_dirty(made[0])
        return made[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.kernmill_autograd.refuse(ctx.label, gradient)
        return None, None, *(never.to(device, kind).expand(n) for n, kind, device in ctx.kinds)


def _base(tensor: Tensor) -> Tensor:
    """Where a view's history is kept. A view that was made a leaf has its own."""
    base = tensor._base
    return tensor if base is None or (tensor.requires_grad and not base.requires_grad) else base


def _floats(values: Iterable[Any]) -> list[Tensor]:
    return [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]


def refuse_tangents(name: str, arguments: Iterable[Any]) -> None:
    """Before a call, in forward mode."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in _floats(arguments)):
        _refuse(name)


def refuse_backward(
    name: str, arguments: Iterable[Any], written: Iterable[Any], results: Iterable[Any]
) -> None:
    """After a call. What it wrote and made gets a history, if torch's own ops would give one."""
    sources = [tensor for tensor in _floats(arguments) if tensor.requires_grad]
    if not (sources and is_grad_enabled()):
        return
    if torch._C._are_functorch_transforms_active():
        _refuse(name)
    for source in sources:
        _unrestrict(source)
    for result in _floats(results):
        _NoGradient.apply(name, [result], *sources)
    for tensor in _floats(written):
        _overwrite(name, tensor, sources)


def _unrestrict(tensor: Tensor) -> None:
    """Let a piece of a `split` take up its base's new history, unless it has one of its own."""
    if tensor._is_view() and tensor.output_nr == 0:
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)


def _overwrite(name: str, tensor: Tensor, sources: list[Tensor]) -> None:
    """torch forbids writing a leaf or a piece of a `split`, but a forward pass here may do both."""
    base = _base(tensor)
    if base.is_leaf and base.requires_grad:
        if _refuse_overwritten not in (base._backward_hooks or {}).values():
            base.register_hook(_refuse_overwritten)
        return
    if base.is_inference():
        return  # It can have no history.
    _unrestrict(tensor)
    # The other pieces stay usable if the version stays. They then lead to the old history.
    has_siblings = tensor is not base and base.grad_fn is not None
    if has_siblings:
        base.grad_fn.register_prehook(_refuse_overwritten)  # type: ignore[union-attr]
    with _unsafe_preserve_version_counter(base) if has_siblings else nullcontext():
        _NoGradient.apply(name, [base], base, *sources)
        if tensor.output_nr == 0:
            _ = tensor.grad_fn  # A view takes up the new history when it is asked.


def write_prologue(code: Unrolled, name: str) -> None:
    """The line for the start of a written-out call."""
    refuse = code.name(partial(refuse_tangents, name))
    code.add(f"if {code.name(forward_ad)}._current_level >= 0: {refuse}(values)")


def write_epilogue(
    code: Unrolled, name: str, given: Sequence[int], written: Sequence[int], made: Sequence[int]
) -> None:
    """The lines for its end. The positions are those of torch tensors among the values."""
    changed, results = ("".join(f"v{i}, " for i in indices) for indices in (written, made))
    tracked = " or ".join(f"values[{index}].requires_grad" for index in given)
    refuse = code.name(partial(refuse_backward, name))
    code.add(f"if {code.name(is_grad_enabled)}() and ({tracked}):")
    code.add(f"    {refuse}(values, ({changed}), ({results}))")
    if written:  # An earlier op may have saved the old values for its own backward pass.
        code.add(f"else: {code.name(torch._C._increment_version)}(({changed}))")


def register(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """Implement an op that `library` has defined. Differentiating it raises, also in a trace."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")
    formals = op._schema.arguments
    writes = [f.name for f in formals if f.alias_info and f.alias_info.is_write]

    def below_autograd(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)

    def autograd(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(packet, tree_leaves((args, kwargs)))
        if not (is_grad_enabled() and _any_requires_grad(*args, **kwargs)):
            if _is_plain(keys.raw_repr()):  # Dispatching again would cost more than a small kernel.
                return kernel(*args, **kwargs)
            return below_autograd(keys, *args, **kwargs)
        named = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        arguments, written = tree_leaves(named), tree_leaves([named.get(key) for key in writes])
        versioned = tuple(t for t in _floats(written) if not t.is_inference())
        with torch.no_grad(), _unsafe_preserve_version_counter(versioned):
            results = below_autograd(keys, *args, **kwargs)
        fresh = [r for r in tree_leaves(results) if not any(r is given for given in arguments)]
        refuse_backward(packet, arguments, written, fresh)
        return results

    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)


@cache
def _is_plain(raw_keys: int) -> bool:
    """Whether no mode, subclass or transform lies between autograd and the device's kernel."""
    below = DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_ADInplaceOrView_keyset
    below = below.remove(DispatchKey.BackendSelect)
    return below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
