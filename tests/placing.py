"""A fixture that runs an adapter on each device, for tests whose tensors stay on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import kernmill as km
from kernmill.compat import _engine, sglang, vllm

_CHECKED = set()


def _on_cpu(function, *args, **options):
    """The first call of each adapter also goes through opcheck, unless it returns an argument."""
    result = function(*args, **options)
    if function not in _CHECKED and not any(result is a for a in args if a is not None):
        _CHECKED.add(function)
        vllm.register(), sglang.register()
        # torch cannot compare fp8 tensors, as its check of the schema would.
        fp8 = any(getattr(a, "dtype", None) == torch.float8_e4m3fn for a in args)
        checks = ["test_faketensor"] + ["test_schema"] * (not fp8)
        for engine in _engine.vllm, _engine.sglang:
            adapter = engine.adapters.get(function.__name__)
            if adapter and adapter.function is function:
                op = getattr(getattr(torch.ops, adapter.namespace), function.__name__)
                torch.library.opcheck(op.default, args, options, test_utils=checks)
    return result


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    """On a GPU, what counts is the replay of a graph. Written arguments are copied back."""
    if request.param == "cpu":
        return _on_cpu
    gpu = request.getfixturevalue("gpu")

    def run(function, *args, **options):
        moved, options = [gpu(a) for a in args], {name: gpu(o) for name, o in options.items()}
        function(*moved, **options)
        gpu.compiled()
        km.check_errors()
        pairs = [(a, b) for a, b in zip(args, moved, strict=True) if isinstance(a, torch.Tensor)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = function(*moved, **options)
        for original, copy in pairs:
            copy.untyped_storage().copy_(original.untyped_storage())
        graph.replay()
        for original, copy in pairs:
            original.copy_(copy)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

    return run
