"""An op called by itself is a function of one call, sent down the usual route and cached."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from kernmill import _cache
from kernmill._jit import torch_ops
from kernmill.compiler.frontend import opaque
from kernmill.compiler.frontend.function import Function, op_function
from kernmill.compiler.specs import Op
from kernmill.errors import ArgumentError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.artifact.manifest import ScalarParameter
from kernmill.runtime.call import arrays, memo
from kernmill.runtime.drivers import devices
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.program import Program
from kernmill.runtime.weight import Weight
from kernmill.targets import Target

_PROGRAMS: dict[tuple[Any, ...], Program] = {}


def publish(op: Op) -> Callable[..., Any]:
    """The op's public function. It is written out, because `inspect` binds arguments slowly."""
    run = memo.memoized(partial(_check, op))
    torch_ops.define(op, run)
    hooked = " or ".join(f"{name} is not None" for name in op.hooks)
    runner = f"(with_hooks(spec) if {hooked} else run)" if hooked else "run"
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    # A closure, since torch.compile takes the globals of equally named modules to be the same.
    source = (
        "def enclose(spec, run, with_hooks, record, is_tracing):\n"
        f"    def {op.name}{inspect.Signature(parameters)}:\n"
        f"        values = ({', '.join(op.signature.parameters)},)\n"
        f"        return record(spec, values) if is_tracing() else {runner}(values)\n"
        f"    return {op.name}\n"
    )
    scope: dict[str, Any] = {"__name__": "kernmill.ops"}
    exec(source, scope)
    function = scope["enclose"](op, run, _with_hooks, opaque.call, opaque.is_tracing)
    function.__qualname__, function.__doc__ = op.name, op.definition.__doc__
    function.__annotations__ = op.definition.__annotations__
    return function


@cache
def _with_hooks(op: Op) -> Callable[[tuple[Any, ...]], Any]:
    """A hook has a closure to follow, so such a call is compiled as a function is."""
    from kernmill._jit.guarded import Guarded

    def call(*values: Any) -> Any:
        return opaque.call(op, values)

    kind = inspect.Parameter.POSITIONAL_ONLY
    formals = [inspect.Parameter(name, kind) for name in op.signature.parameters]
    call.__name__, vars(call)["__signature__"] = op.name, inspect.Signature(formals)
    tensors = (name for name in (*op.types, *op.outputs) if name not in op.hooks)
    return partial(Guarded(call, {name: op.dynamic_axes(name) for name in tensors}), kwargs={})


def common_device(name: str, values: dict[str, Any]) -> str:
    """The device of the first tensor or weight. The others must be there too."""
    places = {}
    for key, value in values.items():
        if isinstance(value, Weight):
            places[key] = value.device
        elif arrays.family_of(value):
            places[key] = arrays.describe(f"{name}: {key}", value)[1].device
    first, device = next(iter(places.items()), ("", "cpu"))
    if device not in ("cpu", "meta") and not device.startswith("cuda:"):
        raise ArgumentError(f"{name}: {first}: expected device cpu or cuda, got {device}")
    for key, place in places.items():
        if place != device:
            raise ArgumentError(
                f"{name}: {key}: expected device {device}, like {first}, got {place}"
            )
    return device


def specialize(
    op: Op, values: Sequence[Any]
) -> tuple[Callable[[Target], Function], dict[str, TensorType]]:
    """Check a call. Gives the function that serves all calls like it, and this call's results."""
    args = {k: _type_of(op, k, v) for k, v in zip(op.signature.parameters, values, strict=True)}
    found = op.infer(args)
    args |= {name: result for name, result in found.results.items() if name in op.outputs}
    general = {k: op.generalize(k, v) if isinstance(v, TensorType) else v for k, v in args.items()}
    return partial(op_function, op, general, found.sizes), found.results


def _check(op: Op, values: Sequence[Any]) -> memo.Caller:
    device = common_device(op.name, dict(zip(op.signature.parameters, values, strict=True)))
    function_for, results = specialize(op, values)
    if device == "meta":
        return partial(_on_meta, op, function_for, results)
    target = devices.target_of(device)
    function = function_for(target)
    key = op.name, function.parameters, target, device
    if key not in _PROGRAMS:
        _PROGRAMS[key] = Program(artifact_of(function, target), device)
    return _PROGRAMS[key].check(op.name, values)


def _type_of(op: Op, name: str, value: Any) -> Any:
    """All that the compiler is told of an argument."""
    if name in op.scalars:
        default = op.signature.parameters[name].default
        has_default = default is not inspect.Parameter.empty
        if has_default and (value is None or default is not None or op.scalars[name].default):
            return default
        return ScalarParameter(name, op.scalars[name].type)
    if isinstance(value, Weight):
        return value._type
    if arrays.family_of(value):
        return TensorType(*arrays.describe(name, value)[1][:2])
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_integer else value


def artifact_of(function: Function, target: Target) -> Artifact:
    def build() -> Artifact:
        from kernmill.compiler import pipeline

        return pipeline.back_end([pipeline.front_end(function, target)], target)

    description = f"{function.parameters} {function.kernel}"
    name = function.name
    return _cache.fetch(name, description, target, build, [name], function.parameters)


def _on_meta(
    op: Op,
    function_for: Callable[[Target], Function],
    results: dict[str, Any],
    values: Sequence[Any],
) -> Any:
    _cache.fill(lambda target: artifact_of(function_for(target), target))
    empty = arrays.torch_family().allocator
    made = {name: empty(result.shape, result.dtype, "meta")() for name, result in results.items()}
    named = zip(op.signature.parameters, values, strict=True)
    made |= {name: value for name, value in named if name in op.outputs and value is not None}
    return opaque.bundle(list(made.values()))
