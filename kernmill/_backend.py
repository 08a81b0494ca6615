"""`torch.compile(backend="kernmill")`. torch loads this module by its entry point."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernmill import _jit, ops  # noqa: F401  (ops registers what traces are made of)
from kernmill.compiler import dynamo, trace
from kernmill.compiler.read import read
from kernmill.errors import UnsupportedError
from kernmill.runtime import devices, memo
from kernmill.runtime.program import Program


def compile_graph(module: Any, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """One of torch.compile's graphs as one artifact."""
    if options:
        raise UnsupportedError(f"the kernmill backend takes no mode or options, got {options}")
    found = dynamo.retrace(module)
    device = devices.canonical(found.device)
    graph = read(found.function, found.trace)
    token = trace.EXAMPLE_SIZES.set(found.examples)
    try:
        program = Program(_jit.artifact_of(graph, devices.target_of(device)), device)
    finally:
        trace.EXAMPLE_SIZES.reset(token)
    run = memo.memoized(partial(program.check, graph.name))
    select, finish = found.select, found.finish
    captured = [tensor.to(device) for tensor in graph.captured]
    return lambda *args: finish(args, run([*select(args), *captured]))
