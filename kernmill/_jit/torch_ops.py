"""`torch.ops.kernmill.*`: each op under torch's dispatcher, with a shortcut past it.

The dispatcher takes as long as a small kernel, and most calls need nothing of it: an op refuses
gradients by itself.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from types import NoneType
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.fx.immutable_collections import immutable_list

from kernmill import _cache
from kernmill.compiler.frontend import opaque, torch_schema
from kernmill.compiler.specs import Op
from kernmill.errors import ArgumentError
from kernmill.runtime.call import gradients, memo, status
from kernmill.runtime.drivers import devices
from kernmill.runtime.weight import GPU_ALIGNMENT, Weight, restore

Kernel = Callable[..., Any]  # It takes the arguments of one overload.

_LIBRARY = torch.library.Library("kernmill", "DEF")
_PLAIN = {torch.Tensor, torch.nn.Parameter, bool, int, float, str, NoneType, list, immutable_list}


def define(op: Op, run: memo.Caller) -> None:
    """`run` takes the values of the op's own parameters."""
    switches = torch_schema.switches(op)
    kernels, overloads = dict[tuple[str, ...], Kernel](), {}
    for count in range(len(switches) + 1):
        for chosen in itertools.combinations(switches, count):
            overloads[chosen] = name = f"{op.name}.{'_'.join(chosen)}".rstrip(".")
            names, schema = torch_schema.overload(op, chosen)
            _LIBRARY.define(name + schema)
            kernels[chosen] = _kernel(op, names, chosen, run)

    def by_keywords(*args: Any, **kwargs: Any) -> Any:
        return kernels[tuple([name for name in switches if name in kwargs])](*args, **kwargs)

    packet = getattr(torch.ops.kernmill, op.name)
    _add_shortcut(packet, kernels[()], by_keywords)
    torch.jit._builtins._register_builtin(packet.op, f"kernmill::{op.name}")
    for chosen, name in overloads.items():
        kernel, fake = kernels[chosen], opaque.fake(op, chosen)
        _add_shortcut(getattr(packet, "_".join(chosen) or "default"), kernel, kernel)
        gradients.register(_LIBRARY, name, kernel)
        torch.library.register_fake(f"kernmill::{name}", partial(_meta, kernel, fake), lib=_LIBRARY)


def _meta(kernel: Kernel, fake: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    is_precompiling = _cache.PRECOMPILING.get() and not opaque.is_tracing()
    return (kernel if is_precompiling else fake)(*args, **kwargs)


def _add_shortcut(registered: Any, by_position: Kernel, by_keywords: Kernel) -> None:
    """A call of plain tensors, which no mode, transform or tracer watches, goes to its kernel."""
    dispatch, is_plain = registered._op, _PLAIN.issuperset

    @wraps(dispatch)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_plain(map(type, (*args, *kwargs.values()) if kwargs else args)) and not (
            _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
        ):
            try:
                return by_keywords(*args, **kwargs) if kwargs else by_position(*args)
            except status.BadIndex:
                raise
            except (ArgumentError, TypeError):
                pass  # Nothing has run. torch converts some arguments, such as 1 for True.
        return dispatch(*args, **kwargs)

    registered._op = call


def _kernel(op: Op, names: list[str], chosen: tuple[str, ...], run: memo.Caller) -> Kernel:
    """It is written out, because `inspect` binds arguments slowly."""
    own, formal = op.signature.parameters, inspect.Parameter
    formals = [
        formal(name, formal.POSITIONAL_OR_KEYWORD, default=getattr(own.get(name), "default", None))
        for name in names
    ]
    formals += (formal(name, formal.KEYWORD_ONLY) for name in chosen)
    lines = [f"if {name} is None or {name} is False: _leave_out({name!r})" for name in chosen]
    for name in op.quantizable:
        restorer = f"_restorer({op.name!r}, {name!r}, {name}_descriptor, len(_buffers))"
        lines += [
            f"if {name}_descriptor:",
            f"    _buffers = ({name}, *({name}_buffers or ()))",
            f"    {name} = {restorer}(_buffers)",
        ]
    values = (name if name in (*names, *chosen) else repr(own[name].default) for name in own)
    results = op.results_of({flag: flag in chosen for flag in op.result_flags.values()})
    made = {name: f"_result{number}" for number, name in enumerate(results)}
    lines.append(f"{', '.join(made.values()) or '_'} = _run(({', '.join(values)},))")
    lines.append(f"return {', '.join(made[name] for name in results if name not in chosen)}")

    def leave_out(name: str) -> None:
        raise ArgumentError(f"{op.name}: leave {name} out unless it is True or a tensor")

    scope: dict[str, Any] = {"_run": run, "_restorer": _restorer, "_leave_out": leave_out}
    exec("\n    ".join([f"def kernel{inspect.Signature(formals)}:", *lines]), scope)
    return scope["kernel"]


@lru_cache(maxsize=1024)
def _restorer(op: str, name: str, descriptor: str, count: int) -> memo.Caller:
    """What makes a `Weight` of `count` buffers, and checks each kind of them only once."""

    def check(buffers: Sequence[Any]) -> memo.Caller:
        weight = restore(descriptor, buffers)
        if weight._flaw:
            raise ArgumentError(f"{op}: {name}: {weight._flaw}")
        if weight.device == "meta":
            return partial(restore, descriptor)
        # This Weight lives for one call, so it would be packed again at every one.
        if weight.layout != (layout := devices.target_of(weight.device).weight_layout):
            raise ArgumentError(
                f"{op}: {name}: expected the buffers of a Weight packed as {layout},"
                f" got {weight.layout}: call its .to(device) first"
            )
        fields, state, is_on_gpu = vars(weight), type(weight._state), weight.device != "cpu"
        del fields["_state"]  # Which would keep these buffers alive.

        def alike(buffers: Sequence[Any]) -> Weight:
            if is_on_gpu and any(buffer.data_ptr() % GPU_ALIGNMENT for buffer in buffers):
                return restore(descriptor, buffers)
            twin = Weight.__new__(Weight)
            twin.__dict__ = {**fields, "_state": state(layout, tuple(buffers), descriptor)}
            return twin

        return alike

    return memo.memoized(check)
