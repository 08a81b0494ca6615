"""Sends the calls that these tests make through `torch.library.opcheck` too.

Of a test's first case, that is each adapter's first call that succeeds on small CPU tensors.
"""

import functools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kernmill as km
from kernmill.compat import _engine, sglang, vllm

# Handles do not outlive their test, and the top-k ops are told strides that opcheck's copies lack.
LEFT_OUT = ("onednn", "top_k_per_row")
_calls = []  # Holds one dictionary while a test is watched.


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_ordinary(tensor):
    return type(tensor) is torch.Tensor and tensor.is_cpu and 0 < tensor.numel() < 2**22


def _watched(name, adapter):
    @functools.wraps(adapter.function)
    def call(*args, **kwargs):
        key, tensors = (adapter.namespace, name), _tensors((args, kwargs))
        if not _calls or key in _calls[0] or not tensors or not all(map(_is_ordinary, tensors)):
            return adapter.function(*args, **kwargs)
        before = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        results = adapter.function(*args, **kwargs)
        if not any(result.isnan().any() for result in _tensors(results)):  # NaN equals nothing.
            _calls[0][key] = before
        return results

    return call


for module, engine in ((vllm, _engine.vllm), (sglang, _engine.sglang)):
    for name, adapter in engine.adapters.items():
        if not any(word in name for word in LEFT_OUT):
            setattr(module, name, _watched(name, adapter))


@pytest.fixture(autouse=True)
def _opcheck(request):
    case = getattr(request.node, "callspec", None)
    _calls[:] = [] if case and any(case.indices.values()) else [{}]
    yield
    for (namespace, name), (args, kwargs) in (_calls.pop() if _calls else {}).items():
        vllm.register(), sglang.register()
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if not any(t.is_floating_point() and t.itemsize == 1 for t in _tensors((args, kwargs))):
            checks.append("test_schema")  # It compares values, which torch cannot do for fp8.
        op = getattr(getattr(torch.ops, namespace), name).default
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", km.SlowPathWarning)
            torch.library.opcheck(op, args, kwargs, test_utils=checks)
