"""The compiler's input: a Python function with typed parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernmill.compiler.frontend import opaque
from kernmill.compiler.specs import Op
from kernmill.runtime.artifact.manifest import (
    ConstantParameter,
    Parameter,
    ScalarParameter,
    TensorParameter,
    WeightParameter,
)
from kernmill.runtime.dtypes import TensorType, WeightType
from kernmill.targets import Target


@dataclass(frozen=True)
class Function:
    """`body` takes one value for each parameter, in order."""

    name: str
    parameters: tuple[Parameter, ...]
    positional: int
    body: Callable[..., Any]
    kernel: str | None = None  # Serve its ops by the kernel of this name, or "generated".


def parameter(name: str, value: Any, target: Target) -> Parameter:
    """A parameter for a type, a scalar or a constant."""
    if isinstance(value, TensorType):
        return TensorParameter(name, value)
    if isinstance(value, WeightType):
        return WeightParameter(name, value, target.weight_layout)
    return value if isinstance(value, ScalarParameter) else ConstantParameter(name, value)


def positional_count(signature: inspect.Signature) -> int:
    return sum(p.kind is not p.KEYWORD_ONLY for p in signature.parameters.values())


def op_function(
    op: Op,
    args: Mapping[str, Any],
    sizes: Mapping[str, Any],
    target: Target,
    name: str | None = None,
    kernel: str | None = None,
) -> Function:
    """A function of one call. `args` are checked, complete, and have the types of the outputs.

    Scalars are run-time values. A number given for one becomes its default.
    """
    parameters: list[Parameter] = []
    for key in op.signature.parameters:
        value, scalar = args[key], op.scalars.get(key)
        if scalar and value is None and scalar.default:
            value = scalar.default(sizes)
        if scalar and value is not None:
            default = value.default if isinstance(value, ScalarParameter) else value
            parameters.append(ScalarParameter(key, scalar.type, default, scalar.positive))
        elif key in op.outputs and value is not None:
            may_be = op.out_may_be if key == "out" else None
            parameters.append(TensorParameter(key, value, optional=True, may_be=may_be))
        else:
            parameters.append(parameter(key, value, target))

    def body(*values: Any) -> Any:
        return opaque.call(op, values)

    count = positional_count(op.signature)
    return Function(name or op.name, tuple(parameters), count, body, kernel)
