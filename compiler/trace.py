"""Stage 1: torch.export. Ordinary torch ops stay as they are; kernmill ops are opaque calls."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from kernmill.compiler.function import Function
from kernmill.compiler.opaque import TARGET, torch_dtype
from kernmill.errors import Error, SpecError
from kernmill.runtime import layouts
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.manifest import ScalarParameter, TensorParameter, WeightParameter
from kernmill.runtime.weight import Weight
from kernmill.targets import Target


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    inputs: dict[str, TensorType]  # By buffer or scalar name, in the program's order.
    returns: Any  # As `Signature.returns`, but the indices are into the program's outputs.


def trace(function: Function, target: Target, device: str = "cpu") -> Trace:
    """Trace with tensors that claim to be on `device`. Scalars are tensors without axes."""
    inputs, structure = _inputs(function), []

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> list[Tensor]:
            remaining, outputs = iter(tensors), list[Tensor]()
            values = [_value(parameter, remaining) for parameter in function.parameters]
            structure.append(_flatten(function.body(*values), outputs))
            return outputs

    names = dict.fromkeys(s for t in inputs.values() for s in t.shape if isinstance(s, str))
    # Distinct examples above 1 keep torch from guessing that two sizes are equal, or are constant.
    examples: dict[Any, Any] = {name: 1009 + 2 * number for number, name in enumerate(names)}
    dims = {name: torch.export.Dim(name.replace("+", "_plus_")) for name in names}
    with FakeTensorMode():
        tensors = tuple(
            torch.empty(
                [examples.get(s, s) for s in t.shape], dtype=torch_dtype(t.dtype), device=device
            )
            for t in inputs.values()
        )
    dynamic = tuple(
        {i: dims[s] for i, s in enumerate(t.shape) if s in dims} for t in inputs.values()
    )
    token = TARGET.set(target)
    try:
        with torch.no_grad():
            program = torch.export.export(
                Wrapper(), tensors, dynamic_shapes=(dynamic,) if tensors else None, strict=False
            )
    except Error:
        raise
    except Exception as why:
        summary = "\n".join(str(why).strip().splitlines()[:6])
        raise SpecError(
            f"{function.name} cannot be traced: {type(why).__name__}: {summary}"
        ) from why
    finally:
        TARGET.reset(token)
    return Trace(program, inputs, structure[-1])


def _inputs(function: Function) -> dict[str, TensorType]:
    inputs = {}
    for p in function.parameters:
        if isinstance(p, TensorParameter):
            inputs[p.name] = p.type
        elif isinstance(p, ScalarParameter):
            inputs[p.name] = TensorType(p.type, ())
        elif isinstance(p, WeightParameter):
            parts = layouts.buffer_types(p.type, p.layout)
            inputs |= {f"{p.name}.{part}": tensor for part, tensor in parts.items()}
    return inputs


def _value(parameter: Any, tensors: Any) -> Any:
    if isinstance(parameter, WeightParameter):
        count = len(layouts.buffer_types(parameter.type, parameter.layout))
        return Weight(parameter.type, parameter.layout, list(itertools.islice(tensors, count)))
    is_tensor = isinstance(parameter, TensorParameter | ScalarParameter)
    return next(tensors) if is_tensor else parameter.value


def _flatten(value: Any, outputs: list[Tensor]) -> Any:
    if value is None:
        return None
    if isinstance(value, Tensor):
        outputs.append(value)
        return len(outputs) - 1
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return (kind, *(_flatten(item, outputs) for item in value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return ("dict", *((key, _flatten(item, outputs)) for key, item in value.items()))
    raise SpecError(
        "a compiled function may return tensors, None, and tuples, lists and dicts of those,"
        f" not {type(value).__name__}"
    )
