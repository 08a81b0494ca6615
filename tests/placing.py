"""A fixture that runs an adapter on each device, for tests whose tensors stay on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import kernmill as km


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    """On a GPU, what counts is the replay of a graph. Written arguments are copied back."""
    if request.param == "cpu":
        return lambda function, *args, **options: function(*args, **options)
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
