"""Runs adapters whose arguments are views of one another, such as caches, on either device."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import kernmill as km
from kernmill.compat import _engine, sglang, vllm


def _memory(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def on_gpu(gpu, function, *args):
    """From a replayed graph. What it writes comes back to the CPU's tensors."""
    twins = {}

    def move(tensor):
        host = _memory(tensor)
        memory = twins.setdefault(host.data_ptr(), (host, host.to(gpu.device)))[1]
        return memory.view(tensor.dtype).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    args = tree_map_only(torch.Tensor, move, args)
    function(*args)
    gpu.compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*args)
    for host, memory in twins.values():
        memory.copy_(host)
    graph.replay()
    km.check_errors()
    for host, memory in twins.values():
        host.copy_(memory)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    if request.param == "cpu":
        return lambda function, *args: function(*args)
    gpu = request.getfixturevalue("gpu")
    return lambda function, *args: on_gpu(gpu, function, *args)


def opcheck(function, *args, **options):
    """Of the torch op that an adapter is registered as."""
    vllm.register(), sglang.register()
    adapters = _engine.vllm.adapters | _engine.sglang.adapters
    namespace = getattr(torch.ops, adapters[function.__name__].namespace)
    torch.library.opcheck(getattr(namespace, function.__name__), args, **options)
