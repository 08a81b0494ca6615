"""Runs a recurrent layer's own code, with kernels in place of transformers' reference functions.

The layer calls those by their global names. So it gets a copy of its `forward` whose globals are an
overlay on its file's, which no other model sees.
"""

import builtins
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernmill import ops
from kernmill.compiler.specs import OPS
from kernmill.integrations.transformers._source import function_of, is_patched

_DEFINITIONS = SimpleNamespace(**{name: op.definition for name, op in OPS.items()})
_WIDTHS, _LARGEST_KEY = range(2, 9), 256


def _convolve(
    ops: Any, x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **options: Any
) -> Tensor | None:
    """x is [batch, channels, tokens]. Like the next two, it gives None for what the op lacks."""
    if activation not in (None, "silu", "swish") or weight.shape[-1] not in _WIDTHS:
        return None
    if options.get("dilation", 1) != 1 or options.get("seq_idx") is not None:
        return None
    rows = x.mT.clone(memory_format=torch.contiguous_format)
    return ops.causal_conv1d(rows, weight, bias, activation=activation and "silu").mT


def _convolve_on(ops: Any, x: Tensor, state: Tensor, *args: Any, **options: Any) -> Tensor | None:
    joined = torch.cat((state, x), -1)
    if (out := _convolve(ops, joined.to(x.dtype), *args, **options)) is None:
        return None
    state.copy_(joined[..., -state.shape[-1] :])
    return out[..., state.shape[-1] :]


def _delta_rule(
    ops: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *more: Any,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None] | None:
    if more or options.get("cu_seqlens") is not None or key.shape[-1] > _LARGEST_KEY:
        return None
    batch, _, heads, size = value.shape
    states = value.new_zeros(batch, heads, key.shape[-1], size, dtype=torch.float32)
    if initial_state is not None:
        states.copy_(initial_state)
    inputs = query, key.to(query.dtype), value.to(query.dtype), g, beta
    rows = (each if each.stride(-1) == 1 else each.contiguous() for each in inputs)
    out = ops.gated_delta_rule(*rows, states, normalize=use_qk_l2norm_in_kernel)
    return out, states if output_final_state else None


def _waves(*shape: int) -> Tensor:
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return torch.sin(steps * 1.7 + sum(shape)).view(shape)


def _trial(kernel: Any) -> tuple[list[Any], dict[str, Any]]:
    if kernel is _delta_rule:
        q, k, v = _waves(3, 1, 5, 2, 4)
        options = {"initial_state": _waves(1, 2, 4, 4), "output_final_state": True}
        gates = {"g": -_waves(1, 5, 2).abs(), "beta": _waves(1, 5, 2).sigmoid()}
        return [q, k, v], options | gates | {"use_qk_l2norm_in_kernel": True}
    state = [_waves(2, 3, 4)] * (kernel is _convolve_on)
    return [_waves(2, 3, 5), *state, _waves(3, 4), _waves(3)], {"activation": "silu"}


_KERNELS: dict[str, tuple[str, Callable[..., Any]]] = {
    "causal_conv1d_fn": ("causal_conv1d", _convolve),
    "causal_conv1d_update": ("causal_conv1d", _convolve_on),
    "torch_chunk_gated_delta_rule": ("gated_delta_rule", _delta_rule),
    "torch_recurrent_gated_delta_rule": ("gated_delta_rule", _delta_rule),
}


@cache
def _agrees(function: Any, kernel: Any) -> bool:
    """Whether the op's definition equals it on a trial input."""
    if function is None or is_patched(function):
        return False
    results = []
    try:
        for run in inspect.unwrap(function), partial(kernel, _DEFINITIONS):
            args, options = _trial(kernel)
            with torch.autocast("cpu", enabled=False):
                results.append((run(*args, **options), args))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    except Exception:  # It takes other arguments, or gives other results.
        return False
    return True


@cache
def ops_in(value: Any) -> frozenset[str]:
    """Those that can serve what a function calls, by itself or through helpers in its file."""
    if (function := function_of(value)) is None or is_patched(function):
        return frozenset()
    scope, found = (own := inspect.unwrap(function)).__globals__, set[str]()
    for name in own.__code__.co_names:
        if name in _KERNELS and _agrees(function_of(scope.get(name)), _KERNELS[name][1]):
            found.add(_KERNELS[name][0])
        elif name.startswith("causal_conv1d") and scope.get(name) not in (None, value):
            found |= ops_in(scope[name])
    return frozenset(found)


class _Overlay(dict[str, Any]):
    """Looks each name up when it is used, and so follows later patches of the file."""

    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__(__builtins__=builtins, __name__=scope["__name__"])
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        value = self._scope[name]
        if name in _KERNELS or name.startswith("causal_conv1d"):
            return _in_place_of(name, value)
        return value


@cache
def _in_place_of(name: str, value: Any) -> Any:
    if name not in _KERNELS or not _agrees(function_of(value), kernel := _KERNELS[name][1]):
        return on_kernels(value)

    def run(*args: Any, **options: Any) -> Any:
        result = kernel(ops, *args, **options)
        return value(*args, **options) if result is None else result

    return run


@cache
def on_kernels(value: Any) -> Any:
    return _overlaid(function_of(value)) if ops_in(value) else value


def _overlaid(function: Any) -> Any:
    """A copy, inside copies of its decorators."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_overlaid(inner)) if c.cell_contents is inner else c for c in cells)
    else:
        scope = _Overlay(scope)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
