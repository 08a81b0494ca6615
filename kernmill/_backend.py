"""`torch.compile(backend="kernmill")`. torch loads this module by its entry point."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from kernmill import _cache
from kernmill._jit import compiled
from kernmill._jit.views import ResultViews
from kernmill.compiler.frontend import dynamo, trace
from kernmill.compiler.frontend.read import read
from kernmill.errors import UnsupportedError
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.call import memo
from kernmill.runtime.drivers import devices
from kernmill.runtime.program import Program
from kernmill.targets import Target


def compile_graph(module: Any, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """One of torch.compile's graphs as one artifact."""
    if options:
        raise UnsupportedError(f"the kernmill backend takes no mode or options, got {options}")
    found = dynamo.retrace(module)
    graph = read(found.function, found.trace)
    given = zip(found.trace.inputs, found.select(inputs), strict=True)
    if strided := {
        n for n, tensor in given if n in graph.contiguous and not tensor.is_contiguous()
    }:
        found = dynamo.retrace(module, strided)
        graph = read(found.function, found.trace)
        if strided & graph.contiguous:
            raise UnsupportedError(
                "expected a contiguous argument, since what the graph does depends on its strides"
            )
    views = ResultViews(graph)

    def artifact(target: Target) -> Artifact:
        token = trace.EXAMPLE_SIZES.set(found.examples)
        try:
            return compiled.artifact_of(graph, target)
        finally:
            trace.EXAMPLE_SIZES.reset(token)

    if found.device.type == "meta":
        return lambda *args: _cache.on_meta(artifact, partial(module, *args))
    device = devices.canonical(found.device)
    program = Program(artifact(devices.target_of(device)), device)
    run = memo.memoized(partial(views.check, program))
    if torch.is_grad_enabled() and dynamo.disables_grad(module):
        run = torch.no_grad()(run)
    select, finish = found.select, found.finish
    captured = [tensor.to(device) for tensor in graph.captured]
    return lambda *args: finish(args, run([*select(args), *captured]))
