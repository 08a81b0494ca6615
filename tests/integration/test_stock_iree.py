"""IREE's own runtime and tools call a library's entries by their names."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import processes
import pytest
import torch
from iree import _runtime_libs

import kernmill as km
from kernmill import ops
from kernmill.runtime.call import arrays
from kernmill.targets import host

pytestmark = pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")


def accumulate(x, total, gain, shift=2.0):
    total += ops.rms_norm(x) * gain + shift
    return {"total": total, "parts": (torch.cat([x, x]) + 1, None)}


CACHES = dict.fromkeys(("k_cache", "v_cache"), "f16[blocks, 16, 1, 64]")
NEW = dict.fromkeys("kv", "f16[n, 1, 64]")
ROWS = {"x": "f32[tokens, 8]", "total": "f32[tokens, 8]"}
KERNELS = {
    "project": {
        "op": "linear",
        "x": "bf16[tokens, 128]",
        "weight": {"format": "int4", "shape": [48, 128], "group": 64},
    },
    "store": {
        "op": "write_kv",
        **dict.fromkeys("kv", "f16[n, 1, 64]"),
        **CACHES,
        "slots": "i32[n]",
    },
    "attend": {
        "op": "paged_attention",
        "q": "f16[tokens, 2, 64]",
        **CACHES,
        "block_table": "i32[seqs, pages]",
        "seq_lens": "i32[seqs]",
        "softcap": "f32",
    },
    "module_linked": {"op": accumulate, **ROWS, "gain": "f32", "shift": "f32"},  # A name of IREE's.
}
TARGETS = {"local-task": "host", "local-sync": "host", "vulkan": "vulkan", "cuda": "cuda-sm90"}
DRIVERS = ["local-task", "local-sync", pytest.param("vulkan", marks=pytest.mark.targets)]
DRIVERS.append(pytest.param("cuda", marks=pytest.mark.gpu))
# Makes the calls in a pickle, and replaces them with what each gave, and its arguments afterwards.
CALLER = """
import functools, pickle, sys
sys.modules["kernmill"] = sys.modules["torch"] = None
import iree.runtime as rt

file, driver, path = sys.argv[1:]
module, device, found = rt.load_vm_flatbuffer_file(file, driver=driver), rt.get_device(driver), {}
visible = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
mapped = {"memory_type": visible, "allowed_usage": rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING}
place = functools.partial(rt.asdevicearray, device, **mapped if driver == "vulkan" else {})
for label, (entry, *args) in pickle.load(open(path, "rb")).items():
    placed = {id(a): place(a) if hasattr(a, "shape") else a for a in args}
    args = [placed[id(a)] for a in args]
    try:
        results = module[entry](*args)
    except ValueError as why:
        found[label] = str(why)
        continue
    results = results if isinstance(results, tuple) else [results]
    found[label] = [
        [a.to_host().copy() if 0 not in a.shape else a.shape for a in each if hasattr(a, "to_host")]
        for each in (results, args)
    ]
with open(path, "wb") as output:
    pickle.dump(found, output)
"""


def draw(dtype, *shape):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return arrays.torch_family().to_numpy(torch.randn(shape, generator=generator).to(dtype))


X, WEIGHT = draw(torch.bfloat16, 37, 128), draw(torch.float32, 48, 128)
Q, KV = draw(torch.float16, 2, 2, 64), draw(torch.float16, 3, 1, 64)
K_CACHE, V_CACHE = draw(torch.float16, 2, 40, 16, 1, 64)
TABLE, LENGTHS = np.arange(40, dtype="i4")[::-1].reshape(2, 20), np.array([300, 7], "i4")
ROW, TOTAL = draw(torch.float32, 2, 5, 8)


def weight():
    return km.quantize(WEIGHT, "int4", group=64)


def calls(target):
    buffers, attention = km.pack(weight(), target).buffers, (Q, K_CACHE, V_CACHE, TABLE, LENGTHS)
    return {
        "project": ("project", X, *buffers),
        "one row": ("project", X[:1], *buffers),
        "no rows": ("project", X[:0], *buffers),
        "bad slot": ("store", KV, KV, K_CACHE, V_CACHE, np.array([0, 640, 1], "i4")),
        "store": ("store", KV, KV, K_CACHE, V_CACHE, np.array([17, -1, 639], "i4")),
        "attend": ("attend", *attention, 0.5),
        "function": ("module_linked", ROW, TOTAL, -3.0),
        "rank": ("project", X[0], *buffers),
        "static size": ("project", X[:, :64], *buffers),
        "dtype": ("project", X.astype("f2"), *buffers),
        "buffer": ("project", X, buffers[0][:, :1], buffers[1]),
        "dynamic size": ("store", KV, KV[:2], K_CACHE, V_CACHE, np.zeros(3, "i4")),
        "twice": ("store", KV, KV, K_CACHE, K_CACHE, np.zeros(3, "i4")),
        "sequences": ("attend", Q[:1], *attention[1:], 0.5),
        "negative": ("attend", *attention, -0.5),
        "infinite": ("attend", *attention, float("inf")),
    }


def artifact(target):
    """In the cache's folder, which a machine without a compiler is given."""
    folder = Path(os.environ["KERNMILL_CACHE"], f"stock-iree-{target}")
    if os.environ.get("KERNMILL_JIT") != "0":
        km.compile({"kernels": KERNELS}, targets=target, out=folder)
    return folder / f"{host.resolve(target).name}.vmfb"


def assert_near(actual, expected, tolerance):
    actual, expected = (np.asarray(each, "f8") for each in (actual, expected))
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_runtime_calls_entries_without_kernmill(driver, tmp_path, request):
    file, path = artifact(TARGETS[driver]), tmp_path / "calls.pickle"
    if driver == "cuda":
        request.getfixturevalue("gpu").compiled()
    path.write_bytes(pickle.dumps(calls(TARGETS[driver])))
    processes.python(CALLER, file, driver, path)
    found = pickle.loads(path.read_bytes())

    product = X.astype("f4") @ weight().dequantize().T
    assert_near(*found["project"][0], product, 1e-2)
    assert_near(*found["one row"][0], product[:1], 1e-2)
    assert found["no rows"][0] == [[0, 48]]

    for stored, before in zip(found["store"][1][2:4], (K_CACHE, V_CACHE), strict=True):
        (expected := before.copy()).reshape(-1, 1, 64)[[17, 639]] = KV[[0, 2]]
        assert np.array_equal(stored, expected)

    for number, length in enumerate(LENGTHS):
        k, v = (c[TABLE[number]].reshape(-1, 64)[:length].astype("f8") for c in (K_CACHE, V_CACHE))
        scores = np.exp(0.5 * np.tanh(Q[number] @ k.T / 8 / 0.5))
        assert_near(found["attend"][0][0][number], scores @ v / scores.sum(-1)[:, None], 3e-3)

    (returned, twice), (_, updated) = found["function"]
    assert_near(updated, TOTAL - 3 * ROW / np.sqrt((ROW**2).mean(-1))[:, None] + 2, 1e-5)
    assert np.array_equal(returned, updated) and np.array_equal(twice, np.tile(ROW + 1, (2, 1)))

    mistakes = {
        "bad slot": "write_kv: slots: expected -1 or a slot of the cache",
        "rank": "project: x: expected bf16[tokens, 128], got another rank",
        "static size": "project: x: expected bf16[tokens, 128]: shape dimension 1 mismatch",
        "dtype": "project: x: expected bf16[tokens, 128]: element type mismatch",
        "buffer": "project: weight.codes: expected u8[",
        "dynamic size": "store: v: expected f16[n, 1, 64]: shape dimension 0 mismatch",
        "twice": "store: k_cache: expected memory of its own",
        "sequences": "attend: q: expected",
        "negative": "attend: softcap: expected a positive number",
        "infinite": "attend: softcap: expected a finite number",
    }
    for label, message in mistakes.items():
        assert message in found[label]


def test_iree_run_module_takes_packed_weights_and_scalars(tmp_path):
    tool = Path(_runtime_libs.__file__).with_name("iree-run-module")
    command = tool, f"--module={artifact('host')}", "--device=local-task"
    inputs = []
    for buffer, element in zip(km.pack(weight(), "host").buffers, ("i8", "bf16"), strict=True):
        buffer.tofile(file := tmp_path / f"{element}.bin")
        inputs.append(f"--input={'x'.join(map(str, buffer.shape))}x{element}=@{file}")
    printed = processes.run(*command, "--function=project", "--input=1x128xbf16=1", *inputs)
    values = re.search(r"1x48xbf16=\[(.*)\]", printed)[1].split()
    assert_near(values, weight().dequantize().sum(-1), 1e-2)

    rows = "--input=2x8xf32=4", "--input=2x8xf32=1", "--input=0.5"
    printed = processes.run(*command, "--function=module_linked", *rows)
    assert "2x8xf32=[3.5 3.5 " in printed and "4x8xf32=[5 5 " in printed
    failed = processes.start(*command, "--function=module_linked", "--input=2x9xf32=4", *rows[1:])
    assert "x: expected f32[tokens, 8]" in processes.finish(failed, status=1)[1]


def test_pack_leaves_the_weight_alone_and_needs_no_device():
    packed = km.pack(plain := weight(), "cuda-sm90")
    assert (plain.layout, packed.layout, packed.device) == ("plain", "mma16.v1", "cpu")
    assert np.array_equal(packed.dequantize(), plain.dequantize())
