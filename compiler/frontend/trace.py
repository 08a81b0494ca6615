"""Stage 1: torch.export. Ordinary torch ops stay as they are; kernmill ops are opaque calls."""

import itertools
import math
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)

from kernmill.compiler.frontend.aliasing import Strides
from kernmill.compiler.frontend.capture import Capture
from kernmill.compiler.frontend.flex import as_paged_attention
from kernmill.compiler.frontend.floats import Floats
from kernmill.compiler.frontend.function import Function
from kernmill.compiler.frontend.opaque import STAND_IN, TARGET, torch_dtype
from kernmill.errors import Error, SpecError, UnsupportedError
from kernmill.runtime import forks
from kernmill.runtime.artifact.manifest import ScalarParameter, TensorParameter, WeightParameter
from kernmill.runtime.dtypes import TensorType
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights import layouts
from kernmill.runtime.workers import thread_map
from kernmill.targets import Target

_TRACING = forks.lock()  # torch keeps a trace's state in globals, so threads take turns.
# Values to trace regions with, for sizes on which torch.compile has conditions.
EXAMPLE_SIZES: ContextVar[dict[str, int] | None] = ContextVar("example sizes", default=None)


class Traced(NamedTuple):
    graph_module: GraphModule
    constants: dict[Node, Tensor]  # Its other placeholders are the function's inputs.


@dataclass(frozen=True)
class Trace:
    program: Traced
    inputs: dict[str, TensorType]  # By buffer or scalar name, in the program's order.
    returns: Any  # As `Signature.returns`, but the indices are into the program's outputs.
    branches: list[Any]  # The conditions on sizes that the function's own Python tested.
    strides_read: Container[str] = ()  # The inputs whose strides it asked for.


def isolated(job: Callable[..., Any], *args: Any) -> Any:
    """Run a tracer on a new thread, out of reach of the caller's autocast and dispatch modes.

    A first call may come from anywhere: from inside `torch.inference_mode` or a compiled graph.
    """
    with forks.postponed(), _TRACING:
        return thread_map(lambda context: context.run(job, *args), [copy_context()], threads=1)[0]


def trace(
    function: Function, target: Target, device: str = "cpu", strided: Container[str] = ()
) -> Trace:
    """Trace with tensors that claim to be on `device`. Scalars are tensors without axes.

    The inputs named in `strided` also claim not to be contiguous.
    """
    follows_default = torch.get_default_device().type != "cpu"
    factories = torch.device(device) if follows_default else nullcontext()
    return isolated(_export, function, target, device, strided, factories)


def _export(
    function: Function, target: Target, device: str, strided: Container[str], factories: Any
) -> Trace:
    inputs, structure, strides_read = _inputs(function), [], set()
    capture = Capture(device)

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> list[Tensor]:
            remaining, outputs = iter(tensors), list[Tensor]()
            values = [_value(parameter, remaining) for parameter in function.parameters]
            named = dict(zip(inputs, tensors, strict=True))
            floats = (named[p.name] for p in function.parameters if _is_float(p))
            with capture, Floats(floats), Strides(named, strided) as strides, as_paged_attention():
                structure.append(_flatten(function.body(*values), outputs))
            strides_read.update(strides.asked)
            return [capture.stand_in(output) for output in outputs]

    names = dict.fromkeys(s for t in inputs.values() for s in t.shape if isinstance(s, str))
    # Distinct examples above 1 keep torch from guessing that two sizes are equal, or are constant.
    # Large ones would overflow the count of elements in a tensor of many dynamic axes.
    counts = (
        math.prod(n if isinstance(n, int) else 1009 for n in t.shape) for t in inputs.values()
    )
    first = 1009 if max(counts, default=0) < 2**48 else 11
    examples: dict[Any, Any] = {name: first + 2 * number for number, name in enumerate(names)}
    dims = {name: torch.export.Dim(f"size{number}") for number, name in enumerate(names)}
    if target.device in ("cuda", "hip") and (taken := sorted({"status", "scratch"} & {*names})):
        raise SpecError(f"expected another name for the size {taken[0]}: a GPU's launches use it")

    def example(kind: TensorType) -> Tensor:
        shape = [examples.get(size, size) for size in kind.shape]
        return torch.empty(shape, dtype=torch_dtype(kind.dtype), device=device)

    def dynamic_axes(kind: TensorType) -> dict[int, Any]:
        return {axis: dims[size] for axis, size in enumerate(kind.shape) if size in dims}

    with FakeTensorMode():
        tensors = tuple(map(example, inputs.values()))
    dynamic = (tuple(map(dynamic_axes, inputs.values())),) if inputs else None
    TARGET.set(target)
    STAND_IN.set(capture.stand_in)
    try:
        with factories, torch.no_grad(), _recording_branches() as branches:
            program = torch.export.export(Wrapper(), tensors, dynamic_shapes=dynamic, strict=False)
    except Error:
        raise
    except (GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound) as why:
        raise SpecError(
            f"{function.name} cannot be traced: it needs the value of a tensor, or of a float"
            " argument, which only a call has. A float from a closure is a constant"
        ) from why
    except (DataDependentOutputException, DynamicOutputShapeException) as why:
        message = f"a compiled function cannot use {why.func}: it needs the values of a tensor"
        raise UnsupportedError(message) from why
    except Exception as why:
        lines = str(why).partition("Exception raised from")[0].strip().splitlines()
        summary = "\n".join(line[:220] for line in lines[:4])
        message = f"{function.name} cannot be traced: {type(why).__name__}: {summary}"
        raise SpecError(message) from why
    lifted, nodes = (
        program.constants | program.state_dict,
        program.graph.find_nodes(op="placeholder"),
    )
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    constants: Any = {node: lifted[spec.target] for node, spec in specs if spec.target is not None}
    traced = Traced(program.graph_module, constants | capture.take(program.graph))
    return Trace(traced, inputs, structure[-1], branches, strides_read)


@contextmanager
def _recording_branches() -> Iterator[list[Any]]:
    """torch settles `x.shape[0] == 1` as false without leaving a guard, so this listens in."""
    conditions, decide, thread = [], torch.SymBool.__bool__, threading.get_ident()

    def record(condition: torch.SymBool) -> bool:
        frame: Any = sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__:  # As in `if x.shape[0] - 1`.
            frame = frame.f_back
        asker = frame.f_globals.get("__name__", "")
        if threading.get_ident() == thread and asker.partition(".")[0] != "torch":
            conditions.append(condition.node.expr)
        return decide(condition)

    torch.SymBool.__bool__ = record  # type: ignore[method-assign]
    try:
        yield conditions
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def _is_float(parameter: Any) -> bool:
    return isinstance(parameter, ScalarParameter) and parameter.type == "f32"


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
