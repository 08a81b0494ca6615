"""Decomposes a hook, whose values have no axes, into primitives for one kernel to compute."""

from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernmill.compiler.frontend.opaque import torch_dtype
from kernmill.compiler.frontend.views import Sizes
from kernmill.compiler.graph import Instruction, Ref, Region
from kernmill.compiler.passes import stand_ins
from kernmill.compiler.passes.aten import run
from kernmill.compiler.passes.aten.conversions import constant
from kernmill.compiler.passes.aten.recorder import Recorder
from kernmill.errors import UnsupportedError
from kernmill.templates.operands import Real, View, temporary

# Primitives that only a hook has.
PLACEHOLDER = "placeholder"  # (name=)
ELEMENT = "element"  # (is_inside, *indices, table=)
EXPECT = "expect"  # (holds, message=)


class _Lookup(NamedTuple):
    """A captured tensor, with indices for its first axes."""

    table: View
    indices: tuple[Tensor, ...] = ()


class _Recorder(Recorder):
    def expect(self, holds: Tensor, message: str) -> None:
        self.emit(EXPECT, holds, like=((), torch.bool), message=message)


def decompose(hook: Region) -> Region:
    """Its one output is the result. Call it through `isolated`."""
    shape_env, sizes = ShapeEnv(), Sizes()
    recorder, values = _Recorder(shape_env, sizes, "cpu"), dict[Ref, Any]()
    with FakeTensorMode(shape_env=shape_env), enable_python_dispatcher(), torch.no_grad():
        tables = [given for given in hook.inputs if isinstance(given, View)]
        others = [given for given in hook.inputs if not isinstance(given, View | str)]
        given = [*(size for table in tables for size in table.shape), *others]
        numbers = dict(zip(given, stand_ins.make(given, shape_env, sizes), strict=True))
        with recorder:
            for number, operand in enumerate(hook.inputs):
                values[Ref("in", number)] = _input(recorder, operand, numbers)
            for number, instruction in enumerate(hook.instructions):
                recorder.origin = instruction.name
                result = _step(recorder, instruction, values, numbers, shape_env)
                values[Ref("value", number)] = result
            recorder.output(result, temporary("f32").storage)
    (region,) = recorder.steps
    assert isinstance(region, Region)
    return region


def _input(recorder: Recorder, operand: Any, numbers: dict[Any, Any]) -> Any:
    if isinstance(operand, str):
        dtype = torch.float32 if operand == "score" else torch.int32
        return recorder.emit(PLACEHOLDER, like=((), dtype), name=operand)
    if isinstance(operand, Real):
        recorder.input(numbers[operand], operand)
    if not isinstance(operand, View):
        return numbers[operand]
    if operand.shape:
        return _Lookup(operand)
    only = constant(0, torch.int32)
    return _indexed(recorder, _Lookup(operand.insert_axes(0, [1])), only, {1: 1})


def _step(
    recorder: Recorder,
    instruction: Instruction,
    values: dict[Ref, Any],
    numbers: dict[Any, Any],
    shape_env: Any,
) -> Any:
    args, kwargs = instruction.arguments(values.__getitem__)
    match instruction.name, *args:
        case "index", _Lookup() as lookup, [*indices] if all(
            isinstance(i, Tensor) for i in indices
        ):
            return reduce(lambda table, i: _indexed(recorder, table, i, numbers), indices, lookup)
        case "select", _Lookup() as lookup, 0, number:
            return _indexed(recorder, lookup, constant(number, torch.int32), numbers)
    is_scalar = not any(isinstance(each, _Lookup) for each in (*args, *kwargs.values()))
    result = run(instruction, values, shape_env) if is_scalar else None
    if len(recorder.steps) > 1 or not isinstance(result, Tensor) or result.dim():
        raise UnsupportedError(
            f"{instruction.name} needs a whole tensor here: index each axis of a captured tensor"
        )
    return result


def _indexed(recorder: Recorder, lookup: _Lookup, index: Tensor, numbers: dict[Any, Any]) -> Any:
    table = lookup.table
    if index.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError(f"an index must be of int32 or int64, not {index.dtype}")
    if len(indices := (*lookup.indices, index)) < len(table.shape):
        return _Lookup(table, indices)
    pairs = [(i, constant(numbers[n], i.dtype)) for i, n in zip(indices, table.shape, strict=True)]
    wrapped = [(torch.where(i < 0, i + size, i), size) for i, size in pairs]
    is_inside = reduce(and_, ((i >= 0) & (i < size) for i, size in wrapped))
    recorder.expect(is_inside, f"expected an index within a captured tensor {table.type}")
    like = (), torch_dtype(table.dtype)
    return recorder.emit(ELEMENT, is_inside, *(i for i, _ in wrapped), like=like, table=table)
