"""The JIT cache, across processes, and `km.precompile`."""

import shutil
import sys

import processes
import pytest
import torch

import kernmill as km
from kernmill import ops

CALLS = """
import sys, torch
import kernmill as km

@km.jit(dynamic={"x": {0: "tokens"}})
def activate(x, gain):
    shift = x.new_empty(16)
    shift[:] = 1
    return km.ops.silu_and_mul(x) * gain + shift

def calls(device, tokens):
    x = torch.ones(tokens, 32, device=device)
    weight = km.quantize(torch.ones(16, 32, device=device), "int8")
    return km.ops.linear(x, weight), activate(x, 2.0)
"""
RUN = f"""{CALLS}
for tokens in map(int, sys.argv[1:]):
    product, activated = calls("cpu", tokens)
    torch.testing.assert_close(product, torch.full((tokens, 16), 32.0))
    torch.testing.assert_close(activated, torch.full((tokens, 16), 2.4621172))
print(*{{"torch_mlir", "iree.compiler", "cuda.bindings.nvrtc"}} & set(sys.modules))
"""


def entries(cache):
    return sorted(cache.rglob("*.vmfb"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that was filled from meta tensors, and then moved."""
    folder = tmp_path_factory.mktemp("precompiled")
    program = f"""{CALLS}
with km.precompile("host", "cuda-sm90"):
    assert [(y.device.type, *y.shape) for y in calls("meta", 3)] == [("meta", 3, 16)] * 2
"""
    processes.python(program, KERNMILL_CACHE=folder / "before")
    return (folder / "before").rename(folder / "after")


def test_precompile_serves_later_calls_which_import_no_compiler(filled):
    assert len(entries(filled)) == 4 and len(entries(filled / "cuda-sm90")) == 2
    assert processes.python(RUN, 1, 50, KERNMILL_CACHE=filled, KERNMILL_JIT=0).split() == []


def test_a_damaged_entry_is_rebuilt(filled, tmp_path):
    cache = shutil.copytree(filled, tmp_path / "cache", ignore=shutil.ignore_patterns("cuda-*"))
    damaged = entries(cache)[-1]
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert "torch_mlir" in processes.python(RUN, 2, KERNMILL_CACHE=cache)
    assert km.load(damaged).entries == ("linear",)


def test_of_racing_processes_all_succeed(tmp_path):
    racers = [
        processes.start(sys.executable, "-c", RUN, 2, KERNMILL_CACHE=tmp_path) for _ in range(3)
    ]
    for racer in racers:
        processes.finish(racer)
    assert len(entries(tmp_path)) == 2 and not list(tmp_path.rglob("*.tmp"))


def test_an_entry_for_a_better_processor_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    with km.precompile("x86-avx2"):
        ops.silu_and_mul(torch.empty(2, 34, device="meta"))
    monkeypatch.setenv("KERNMILL_JIT", "0")
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-generic")
    with pytest.raises(km.CompileError, match=r"not in the cache .* for x86-generic.*JIT=0"):
        ops.silu_and_mul(torch.zeros(2, 34))
    monkeypatch.setenv("KERNMILL_CPU_TARGET", "x86-avx2")
    assert not ops.silu_and_mul(torch.zeros(2, 34)).any()


def test_meta_tensors_alone_compile_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path))
    weights, ids = ops.topk_softmax(torch.empty(5, 8, device="meta"), 2)
    assert (weights.shape, ids.dtype, ids.is_meta) == ((5, 2), torch.int32, True)
    assert not entries(tmp_path)


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNMILL_CACHE", str(tmp_path / "file"))
    with pytest.raises(km.CompileError, match=r"into the cache .*file.*KERNMILL_CACHE"):
        ops.silu_and_mul(torch.zeros(2, 38))
