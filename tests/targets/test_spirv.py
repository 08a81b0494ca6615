"""Vulkan, on whatever adapter there is, and Metal, which is only built."""

import re
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
import torch

import kernmill as km
from kernmill._conformance import cases, cell
from kernmill.compiler.backend.spirv import forms
from kernmill.runtime import resident
from kernmill.runtime.artifact import shaders
from kernmill.runtime.executors import vm

pytestmark = [pytest.mark.targets, pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")]

FUNCTIONS = """
import torch
from kernmill import ops
from torch.nn import functional as F


def torch_ops(x, w):
    a, b = (x + 1).view(-1, 6).chunk(2, -1)
    y = torch.cat([F.gelu(a, approximate="tanh") - F.silu(b), (1 - a).tanh() / b.exp()], -1)
    y = y.reshape(x.shape).softmax(-1) + (x.abs() + 1).log().sqrt() * (x.pow(2) + 1).rsqrt()
    y = torch.where(x > 0, y.sigmoid(), -y.relu()).clamp(-0.5, 2).masked_fill(x < -1, 3).clone()
    y.add_(x).mul_(2)
    scores = (y @ y.transpose(1, 2)).amax(-1).unsqueeze(-1) + (y * 2)[..., 1:].mean(-1, True)
    return torch.maximum(scores, (y + 1)[..., 0].unsqueeze(-1)).flatten().sum().to(w.dtype) * w


def step(ids, table, k_cache, v_cache, slots):
    x = table[ids]
    ops.write_kv(x[:, :1], x[:, 1:], k_cache, v_cache, slots)
    return x
"""
CACHES = {"k_cache": "f32[blocks, 4, 1, 8]", "v_cache": "f32[blocks, 4, 1, 8]"}
EIGHT = "rms_norm silu_and_mul rotary_embedding write_kv paged_attention linear topk_softmax"
EIGHT += " fused_experts"


def first_case(op):
    return next(str(c) for c in cases.CASES if c.op == op and c.args[0] == torch.float32)


@pytest.mark.parametrize("op", EIGHT.split())
def test_an_op_runs_on_vulkan_and_builds_for_metal(op):
    vulkan, metal = (cell.prove(cell.Cell(t, op, first_case(op))) for t in ("vulkan", "metal"))
    assert vulkan.status in ("ran", "emulated"), vulkan.reason
    assert metal.status in ("ran", "built"), metal.reason


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("portable")
    (source := folder / "functions.py").write_text(FUNCTIONS)
    step = {"ids": "i64[n]", "table": "f32[5, 2, 8]", **CACHES, "slots": "i32[n]"}
    weight = {"format": "int4", "shape": [2048, 1024], "group": 128}
    kernels = {
        "torch_ops": {"op": f"{source}:torch_ops", "x": "f32[a, b, 6]", "w": "f16[3]"},
        "step": {"op": f"{source}:step", **step},
        "down": {"op": "linear", "x": "f32[n, 1024]", "weight": weight},
    }
    km.compile({"kernels": kernels}, targets="vulkan,metal", out=folder)
    return km.load(folder, device="vulkan")


# A software adapter gets the right results whatever these say, and a GPU does not.
READ_ONLY = re.compile(rb"G\0\x03\0....\x18\0\0\0", re.DOTALL)  # OpDecorate's NonWritable.
THREADS = re.compile(rb"\x10\0\x06\0....\x11\0\0\0(.)", re.DOTALL)  # OpExecutionMode's LocalSize.
THREAD_INDEX = re.compile(rb"G\0\x04\0....\x0b\0\0\0\x1b\0\0\0", re.DOTALL)  # LocalInvocationId.
STORED = Path(__file__).parents[1] / "fixtures/vulkan"


def test_a_shader_of_the_first_release_reaches_the_driver_without_read_only_marks(monkeypatch):
    loaded, load = [(STORED / "vulkan.vmfb").read_bytes()], vm.Module
    monkeypatch.setattr(vm, "Module", lambda own, hal: loaded.append(own.data) or load(own, hal))
    x = torch.randn(300, 5, 70)
    torch.testing.assert_close(km.load(STORED, device="vulkan").total(x), x.sum(1))
    assert [bool(READ_ONLY.search(data)) for data in loaded] == [True, False]


def test_a_new_library_has_no_read_only_marks(lib):
    """Its scatters have buffers that several variables alias."""
    data = lib._program.artifact.data
    assert THREADS.search(data) and not READ_ONLY.search(data) and shaders.migrated(data) == data


def test_stock_iree_runs_a_new_artifact(tmp_path):
    """The sum lies along a middle axis, and its threads must share it out."""
    (file,) = km.compile(STORED / "spec.toml", targets="vulkan", out=tmp_path)
    data, x = file.read_bytes(), torch.randn(300, 5, 70).numpy()
    assert not READ_ONLY.search(data) and THREAD_INDEX.search(data)
    assert ord(*THREADS.findall(data)) == 64

    adapter, instance = resident.adapter("vulkan:0"), rt.VmInstance()
    module = rt.VmModule.copy_buffer(instance, data)
    context = rt.VmContext(instance, [rt.create_hal_module(instance, adapter.hal), module])
    out, arguments = np.zeros((300, 70), np.float32), rt.VmVariantList(0)
    buffers = [
        *map(adapter.upload, (np.zeros(1), np.zeros(1), x, out))
    ]  # Status and scratch first.
    for buffer in buffers:
        arguments.push_ref(buffer)
    for integer in (0, 0, len(x)):  # Addresses, which shaders have no use for, and the tokens.
        arguments.push_int(integer)
    context.invoke(module.lookup_function("entry.total.call"), arguments, rt.VmVariantList(0))
    adapter.download(buffers[-1], out)
    np.testing.assert_allclose(out, x.sum(1), atol=1e-5)


class ByReciprocal(torch.Tensor):
    """Divides as GPUs do."""

    def __truediv__(self, other):
        return self * other.reciprocal()


@pytest.mark.parametrize("scale", [30.0, 7.0, 0.7, 0.003, 3 / 448, 11 / 448, 1e-30, 1e30])
def test_a_cache_gets_the_nearest_fp8_number_though_division_is_inexact(scale):
    """For every bf16 number, among which are all ties."""
    x, y = (torch.arange(1 << 16, dtype=torch.int32) << 16).view(torch.float32), torch.tensor(scale)
    x = x[~x.isnan()]
    found = forms._quotient(x.as_subclass(ByReciprocal), y)
    actual, expected = (q.clamp(-448, 448).to(cases.E4M3).view(torch.uint8) for q in (found, x / y))
    assert torch.equal(actual, expected)


def test_a_division_that_rounds_down_is_left_alone():
    with forms._Forms():
        assert torch.div(torch.tensor(7.0), torch.tensor(2.0), rounding_mode="floor") == 3


def test_torch_ops(lib):
    exec(FUNCTIONS, scope := {})
    x, w = torch.randn(3, 5, 6), torch.randn(3).half()
    torch.testing.assert_close(lib.torch_ops(x, w), scope["torch_ops"](x, w))


def test_caches_stay_on_the_device_and_indices_are_checked(lib):
    table = np.arange(80, dtype=np.float32).reshape(5, 2, 8)
    caches = [km.upload(np.ones((2, 4, 1, 8), np.float32), "vulkan") for _ in range(2)]
    x = lib.step(np.array([4, -1, 2]), table, *caches, np.array([5, 0, -1], np.int32))
    assert np.array_equal(x, table[[4, -1, 2]])
    for ids, slot, name in ((0, 8, "slots"), (0, -2, "slots"), (2**32, -1, "index")):
        with pytest.raises(km.ArgumentError, match=f"{name}: expected .*(slot|position)"):
            lib.step(np.array([ids]), table, *caches, np.array([slot], np.int32))
    for cache, row in zip(caches, table[4], strict=True):
        expected = np.ones((8, 8), np.float32)
        expected[[5, 0]] = row
        assert np.array_equal(cache.numpy().reshape(8, 8), expected)


def test_a_weight_on_the_host_warns_and_one_on_the_device_does_not(lib, recwarn):
    weight, x = km.quantize(torch.randn(2048, 1024), "int4", group=128), torch.randn(2, 1024)
    resident = lib.down(km.upload(x, "vulkan"), lib.pack("down", weight))
    assert not [w for w in recwarn if "copied" in str(w.message)]
    with pytest.warns(km.SlowPathWarning, match="weight is copied between the host and vulkan"):
        result = lib.down(x, weight)
    assert np.array_equal(resident.numpy(), result)
    torch.testing.assert_close(result, x @ weight.dequantize().T, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("op", ["selective_scan", "causal_conv1d"])
def test_the_rest_is_refused_with_a_reason(op):
    found = cell.prove(cell.Cell("vulkan", op, first_case(op)))
    assert found.status == "unsupported" and "loops over data" in found.reason
