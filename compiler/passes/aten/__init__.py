"""Decomposes plain torch ops into a few dozen primitives, with every promotion spelled out.

Those are all that a loop's body has. torch-mlir and IREE lower far more ops, but many of them
differently from torch. Products, attention, sorts, scans and scatters become calls.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernmill.compiler.frontend.trace import isolated
from kernmill.compiler.frontend.views import Sizes
from kernmill.compiler.graph import GENERATED, Graph, Instruction, Ref, Region
from kernmill.compiler.passes import stand_ins
from kernmill.compiler.passes.aten import (  # noqa: F401  (They add their rules to the table.)
    arithmetic,
    attention,
    elementary,
    indexing,
    ordering,
    products,
    reductions,
    shapes,
    table,
    windows,
)
from kernmill.compiler.passes.aten.recorder import Recorder
from kernmill.errors import Error, UnsupportedError
from kernmill.runtime.artifact.manifest import Check
from kernmill.targets import Target, spirv
from kernmill.templates.kernel import Call
from kernmill.templates.operands import Storage, View


class _Decomposed(NamedTuple):
    region: Region
    steps: list[Call | Region]
    checks: list[Check]  # What the decompositions assume of dynamic sizes.
    slow: dict[str, str]

    def steps_for(self, other: Region) -> Iterator[Call | Region]:
        """The steps of another region with the same body, such as the next layer's."""
        operands = dict(zip(self.region.inputs, other.inputs, strict=True))
        outputs = zip(self.region.outputs, other.outputs, strict=True)
        storages = {own.storage: theirs.storage for own, theirs in outputs}

        def storage(own: Storage) -> Storage:
            return storages.setdefault(own, replace(own))

        def moved(operand: Any) -> Any:
            if isinstance(operand, View) and operand not in operands:
                return replace(operand, storage=storage(operand.storage))
            return operands.get(operand, operand)

        for kernels, reason in self.slow.items():
            other.passes_over(kernels, reason, slow=True)
        for step in self.steps:
            if isinstance(step, Call):
                yield replace(step, args={name: moved(arg) for name, arg in step.args.items()})
            elif step.outputs:
                stored = [o._replace(storage=storage(o.storage)) for o in step.outputs]
                inputs = list(map(moved, step.inputs))
                yield replace(step, inputs=inputs, outputs=stored, source=other)


def decompose(graph: Graph, target: Target) -> Graph:
    steps: list[Call | Region] = []
    checks, known = list(graph.checks), dict[str, _Decomposed]()
    prints = target.device not in spirv.DEVICES and graph.kernel != GENERATED
    for step in graph.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        if (body := step.body()) not in known:
            known[body] = isolated(_decompose, step, target.device, prints)
            checks += known[body].checks
        if target.device in spirv.DEVICES and len(known[body].steps) > 1:
            raise UnsupportedError(
                f"{step.summary()} needs a microkernel, and {target.name} has none"
            )
        steps += known[body].steps_for(step)
    return replace(graph, steps=steps, checks=list(dict.fromkeys(checks)))


def _decompose(region: Region, device: str, prints: bool) -> _Decomposed:
    shape_env, sizes = ShapeEnv(), Sizes()
    recorder = Recorder(shape_env, sizes, device, prints)
    with FakeTensorMode(shape_env=shape_env), enable_python_dispatcher(), torch.no_grad():
        values: dict[Ref, Any] = {}
        for number, value in enumerate(stand_ins.make(region.inputs, shape_env, sizes)):
            values[Ref("in", number)] = value
            if isinstance(value, torch.Tensor):
                recorder.input(value, region.inputs[number])
        with recorder:
            for number, instruction in enumerate(region.instructions):
                recorder.origin = instruction.name
                values[Ref("value", number)] = run(instruction, values, shape_env)
            recorder.origin = ""
            for output in region.outputs:
                if not table.is_empty(value := values[output.value]):
                    recorder.output(value.permute(output.order), output.storage)
    guards = [guard.expr for guard in shape_env.guards if not _excludes_0_or_1(guard.expr)]
    assumed = [sizes.check(guard, region.summary()) for guard in guards]
    return _Decomposed(region, recorder.steps, [*sizes.checks, *assumed], recorder.slow)


def _excludes_0_or_1(condition: Any) -> bool:
    """torch tests that to take shortcuts. The general form is proven for those sizes too."""
    return condition.is_Relational and condition.rel_op == "!=" and condition.rhs in (0, 1)


def run(instruction: Instruction, values: dict[Ref, Any], shape_env: Any) -> Any:
    args, kwargs = instruction.arguments(values.__getitem__)
    try:
        function = table.WHOLE_RULES.get(instruction.function, instruction.function)
        result = table.on_any_strides(function)(*args, **kwargs)
        if any(size.is_number for size in shape_env.replacements.values()):
            raise table.Refused("it takes only static sizes")
    except Error:
        raise
    except Exception as why:  # torch's decompositions have limits of their own.
        reason = str(why).strip().partition("\n")[0][:200]
        message = f"a compiled function cannot use {instruction.name} here: {reason}"
        raise UnsupportedError(message) from why
    return result
