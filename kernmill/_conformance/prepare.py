"""Turns a case into trials: makes its arguments, compiles, and finds the answers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernmill import ops  # noqa: F401  (registers what traces are made of)
from kernmill._conformance import measure, reference
from kernmill._conformance.cases.common import Args, Case, awkward
from kernmill._conformance.trial import Trial
from kernmill._jit import compiled, eager
from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.specs import OPS
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.dtypes import FLOATS, TensorType, short_name
from kernmill.runtime.weight import Weight
from kernmill.targets import Target

_ZEROS = partial(torch.zeros, dtype=torch.float64)
_WIDER: dict[Any, Any] = {torch.Tensor.float: torch.Tensor.double, torch.zeros: _ZEROS}


def _hooks(op: str, args: Args) -> Args:
    return {name: args[name] for name in OPS[op].hooks if callable(args.get(name))}


def in_order(op: str, args: Args) -> Args:
    """What an entry takes. Hooks are compiled into it."""
    bound = OPS[op].signature.bind(**args | dict.fromkeys(_hooks(op, args)))
    bound.apply_defaults()
    return bound.arguments


def result_types(op: str, args: Args) -> dict[str, TensorType]:
    return eager.specialize(OPS[op], list(in_order(op, args).values()))[1]


def artifact_for(op: str, args: Args, target: Target, kernel: str | None = None) -> Artifact:
    """From the JIT cache."""
    function = eager.specialize(OPS[op], list(in_order(op, args).values()))[0](target)
    function = replace(function, kernel=kernel)
    if not (hooks := _hooks(op, args)):
        return eager.artifact_of(function, target)

    def body(*values: Any) -> Any:
        given = dict(zip(OPS[op].signature.parameters, values, strict=True))
        return function.body(*(given | hooks).values())

    hooked = replace(function, body=body)
    return compiled.artifact_of(read(hooked, trace(hooked, target)), target)


def answers(case: Case, args: Args) -> Args:
    """What a call must return, and leave in the arguments that it writes.

    The op's definition says so, unless a reference has been written apart from it. Those leave
    activations as they are, so they do not serve with `act_quant`, and run no hooks.
    """
    if hasattr(reference, case.op) and not (args.get("act_quant") or _hooks(case.op, args)):
        given = {name: measure.exact(value) for name, value in args.items()}
        returned = getattr(reference, case.op)(**given)
    elif case.bound in (measure.IDENTICAL, measure.NEIGHBOURS):  # Its roundings are the result.
        given = {n: v.clone() if isinstance(v, torch.Tensor) else v for n, v in args.items()}
        returned = OPS[case.op].definition(**given)
    else:
        given = {name: _widened(name, value) for name, value in args.items()}
        with _Float64():
            returned = OPS[case.op].definition(**given)
    listed = returned if isinstance(returned, tuple) else [returned] * (returned is not None)
    written = {name: given[name] for name in OPS[case.op].writes if args.get(name) is not None}
    found = dict(zip(result_types(case.op, args), listed, strict=True)) | written
    return {name: measure.exact(value) for name, value in found.items()}


def _widened(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return "f32" if name == "out_dtype" else value
    return value.double() if short_name(value.dtype) in FLOATS else value.clone()


class _Float64(TorchFunctionMode):
    """What a definition computes in f32 is computed in float64."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _WIDER.get(function, function)(*args, **(kwargs or {}))


def awkward_outputs(case: Case, args: Args) -> Args:
    """What a strided case passes in for its results."""
    types = result_types(case.op, args) if case.strided else {}
    shapes: Args = {name: types[name].shape for name in OPS[case.op].outputs if name in types}
    return {
        name: awkward(torch.zeros(shape, dtype=torch_dtype(types[name].dtype)))
        for name, shape in shapes.items()
    }


def trials(case: Case, target: Target, kernel: str | None = None) -> list[Trial]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [_trial(case, args, target, kernel) for args in case.calls()]


def _trial(case: Case, args: Args, target: Target, kernel: str | None) -> Trial:
    given = in_order(case.op, args | awkward_outputs(case, args))
    artifact, op = (
        artifact_for(case.op, given | _hooks(case.op, args), target, kernel),
        OPS[case.op],
    )
    results = {name: kind.dtype for name, kind in result_types(case.op, args).items()}
    written = [name for name in (*op.writes, *op.outputs) if given[name] is not None]
    return trial_of(artifact, case.op, given, results, written, answers(case, args), case.bound)


def trial_of(artifact: Artifact, entry: str, given: Args, *checked: Any) -> Trial:
    """`checked` are the last fields of a `Trial`."""
    memories: dict[int, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Weight):
            return {"descriptor": value.descriptor, "buffers": list(map(describe, value.buffers))}
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        memories[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
        return {
            "memory": list(memories).index(storage.data_ptr()),
            "dtype": short_name(value.dtype),
            "offset": value.storage_offset(),
            "shape": list(value.shape),
            "strides": list(value.stride()),
        }

    values = {name: describe(value) for name, value in given.items()}
    return Trial(artifact, entry, values, list(memories.values()), *checked)
