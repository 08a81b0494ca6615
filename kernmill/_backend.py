"""`torch.compile(backend="kernmill")`. torch loads this module by its entry point."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

_NAME = "kernmill"
_REGISTRY = "torch._dynamo.backends.registry"


def compile_graph(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    """One of torch.compile's graphs as one artifact."""
    from kernmill import _jit, ops  # noqa: F401  (ops registers what traces are made of)
    from kernmill.compiler import dynamo, trace
    from kernmill.compiler.read import read
    from kernmill.runtime import devices, memo
    from kernmill.runtime.program import Program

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


def register() -> None:
    """Name the backend also where the entry point is not installed.

    torch.compile takes seconds to import, so this waits until someone else does that.
    """
    if (registry := sys.modules.get(_REGISTRY)) is None:
        sys.meta_path.insert(0, _OnImport())
    elif _NAME not in registry._COMPILER_FNS:
        registry.register_backend(compile_graph, _NAME)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            register()

        spec.loader.exec_module = execute_and_register
        return spec
