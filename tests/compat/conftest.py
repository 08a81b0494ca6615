"""Runs adapters on either device, and tries more with the calls that these tests make.

The first good call of each adapter also goes through `torch.library.opcheck`, and the first with
each set of types is mutated and differentiated. Their artifacts are there already, so that costs
little.
"""

import copy
import functools
import inspect
import warnings

import pytest
import torch
from mutations import check_mutations, tensors_in
from torch.utils._pytree import tree_map_only

import kernmill as km
from kernmill.compat import sglang, vllm

# opcheck compares results, which new handles make differ, and its copies have other strides.
_NO_OPCHECK = ("create_onednn", "top_k_per_row")


def _memory(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Caller:
    """On a GPU, what counts is the replay of a graph.

    Whole storages go there and back, so views keep their neighbours, and what they share.
    """

    def __init__(self, gpu):
        self.gpu = gpu

    @property
    def on_gpu(self):
        """Whether the results are a GPU's. With --precompile they are the CPU's."""
        return bool(self.gpu) and self.gpu.device != "meta"

    def __call__(self, function, *args, **options):
        if not self.gpu:
            return function(*args, **options)
        twins = {}

        def move(tensor):
            key, host = tensor.untyped_storage()._cdata, _memory(tensor)
            storage = twins.setdefault(key, (host, host.to(self.gpu.device)))[1].untyped_storage()
            moved = torch.empty(0, dtype=tensor.dtype, device=self.gpu.device)
            return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

        on_the_host = functools.partial(function, *args, **options)
        args, options = tree_map_only(torch.Tensor, move, (args, options))
        function(*args, **options)
        if not self.on_gpu:  # The test goes on, to precompile its later calls too.
            return on_the_host()
        km.check_errors()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = function(*args, **options)
        for host, memory in twins.values():
            memory.copy_(host)
        graph.replay()
        km.check_errors()
        for host, memory in twins.values():
            host.copy_(memory)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    """Calls an adapter on each device, with tensors that the test keeps on the CPU."""
    return Caller(request.getfixturevalue("gpu") if request.param == "cuda" else None)


def _is_ordinary(tensor):
    small = tensor.numel() and tensor.untyped_storage().nbytes() < 2**23
    return type(tensor) is torch.Tensor and tensor.is_cpu and small and not tensor.is_pinned()


def _opcheck(name, engine, args):
    vllm.register(), sglang.register()
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(t.is_floating_point() and t.itemsize == 1 for t in tensors_in(args)):
        checks.append("test_schema")  # It compares values, which torch cannot do for fp8.
    op = getattr(getattr(torch.ops, engine.namespace_of(name)), name).default
    torch.library.opcheck(op, args, test_utils=checks)


def _check_backward(function, writes, args):
    """From whatever float a call made or changed, the way back to any float argument raises."""
    for number in (n for n, t in enumerate(tensors_in(args)) if t.is_floating_point()):
        given = inspect.signature(function).bind(*copy.deepcopy(args)).arguments
        if given.get("inplace") is False or function.__name__ == "rotary_embedding_cpu":
            writes = ()  # It returns what it has changed.
        source = tensors_in(given)[number].requires_grad_()
        made = tensors_in((function(*given.values()), [given[name] for name in writes]))
        for result in (tensor for tensor in made if tensor.is_floating_point()):
            with pytest.raises(km.UnsupportedError, match="has no gradient"):
                torch.autograd.grad(result, source, torch.ones_like(result), retain_graph=True)


@functools.cache
def _watched(name, module, function, config):
    engine = module._ENGINE
    adapter = engine.adapters[name]
    mutated, opchecked = set(), any(word in name for word in _NO_OPCHECK)

    @functools.wraps(function)
    def call(*given, **named):
        nonlocal opchecked
        (bound := inspect.signature(function).bind(*given, **named)).apply_defaults()
        args = bound.args
        types = tuple(getattr(value, "dtype", type(value)) for value in args)
        tensors = tensors_in(args)
        if (types in mutated and opchecked) or not tensors or not all(map(_is_ordinary, tensors)):
            return function(*args)
        before = copy.deepcopy(args)
        results = function(*args)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", km.SlowPathWarning)
            if types not in mutated:
                mutated.add(types)
                seeds = range(first := config.getoption("seed"), first + config.getoption("draws"))
                check_mutations(name, function, adapter.writes, before, seeds)
                _check_backward(function, adapter.writes, before)
            # NaN equals nothing, and the schemas do not show that a result is an argument.
            odd = (r.isnan().any() or any(r is t for t in tensors) for r in tensors_in(results))
            if not (opchecked or any(odd)):
                opchecked = True
                _opcheck(name, engine, before)
        return results

    return call


@pytest.fixture(autouse=True, scope="module")
def _watch(pytestconfig):
    """It ends with each module, so that tests elsewhere get the adapters themselves."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (vllm, sglang):
            for name in module._ENGINE.adapters:
                watched = _watched(name, module, getattr(module, name), pytestconfig)
                patch.setattr(module, name, watched)
        yield
