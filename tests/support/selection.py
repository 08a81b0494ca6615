"""Compiles a function of tensors for any target, and runs it there or in the emulator."""

import pytest
import torch
from torch.utils._pytree import tree_map

import kernmill as km
from kernmill import _emulator as emulator
from kernmill.compiler.frontend.function import Function, parameter
from kernmill.compiler.frontend.read import read
from kernmill.compiler.frontend.trace import trace
from kernmill.compiler.passes.select import select
from kernmill.runtime.dtypes import TensorType, short_name
from kernmill.runtime.program import Program
from kernmill.targets.host import resolve

# For the fixture `run`.
EMULATED = [pytest.param(name, marks=pytest.mark.targets) for name in ("cuda-sm80", "hip-gfx942")]
EVERYWHERE = ["host", *EMULATED, pytest.param("gpu", marks=pytest.mark.gpu)]


def _is_by_token(value, values):
    is_rows = isinstance(value, torch.Tensor) and value.dim() > value.is_floating_point()
    return is_rows and len(value) == len(values[0])


def selected(function, *values, target="host", kernel=None):
    """The first axis is dynamic in the matrices and indices that have the first argument's."""

    def kind(value):
        if isinstance(value, km.Weight):
            return value._type
        shape = ("tokens", *value.shape[1:]) if _is_by_token(value, values) else value.shape
        return TensorType(short_name(value.dtype), tuple(shape))

    target = resolve(target)
    formals = tuple(parameter(f"a{n}", kind(value), target) for n, value in enumerate(values))
    function = Function("f", formals, len(formals), function, kernel)
    return select(read(function, trace(function, target)), target)


def steps(selection):
    return [getattr(step, "op", "region") for step in selection.graph.steps]


def run_on(target, function, calls, kernel=None):
    """Yields the result for each list of arguments, from one artifact."""
    from kernmill.compiler.pipeline import back_end  # The GPU's tests need no compiler.

    artifact = back_end(
        [selected(function, *calls[0], target=target, kernel=kernel)], resolve(target)
    )
    for values in calls:
        if resolve(target).device == "cpu":
            yield Program(artifact, "cpu").check("f", values)(values)
        else:
            yield emulator.run(artifact, "f", list(values))


def run_on_gpu(gpu, function, calls, static=False):
    names = function.__code__.co_varnames
    dynamic = {
        n: {0: "tokens"} for n, v in zip(names, calls[0], strict=False) if _is_by_token(v, calls[0])
    }
    compiled = km.jit(function, dynamic=None if static else dynamic)
    on_gpu = [[*map(gpu, values)] for values in calls]
    returned = [compiled(*values) for values in on_gpu]
    gpu.compiled()
    km.check_errors()
    for values, moved, results in zip(calls, on_gpu, returned, strict=True):
        for value, updated in zip(values, moved, strict=True):
            if isinstance(value, torch.Tensor):
                value.copy_(updated)
        yield tree_map(torch.Tensor.cpu, results)
