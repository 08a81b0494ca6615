"""Files in format version 1, as the first release wrote them, still load and run."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import kernmill as km
from kernmill._conformance import reference
from kernmill._conformance.cases import F16, randn

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1"
MATRIX = runpy.run_path(str(FIXTURE / "spec.py"))["matrix"]()
TOLERANCE = reference.TOLERANCE[F16]
pytestmark = pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")


def stored_weight(target):
    return pickle.loads((FIXTURE / f"{target}.weight.pickle").read_bytes())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu").compiled()
    return request.param


@pytest.mark.parametrize("target", ["x86-generic", "cuda-sm90"])
def test_a_packed_weight_keeps_its_meaning(target):
    weight = stored_weight(target)
    assert weight.layout != "plain" and np.array_equal(weight.dequantize(), MATRIX)


def test_the_gpu_artifact_is_read_even_without_a_gpu():
    with pytest.raises(km.ArtifactError, match="cuda-sm90 is for device 'cuda'"):
        km.load(FIXTURE / "cuda-sm90.vmfb")


@pytest.mark.parametrize("stored", [True, False], ids=["stored-weight", "new-weight"])
def test_block(device, stored):
    lib = km.load(FIXTURE, device=device)
    new = km.quantize(torch.from_numpy(MATRIX), "int4", group=32, symmetric=False)
    weight = lib.pack("block", stored_weight(lib.target) if stored else new)
    for tokens in (1, 21):
        x, gain = randn(F16, tokens, 64), randn(F16, 64)
        result = lib.block(x.to(device), gain.to(device), weight, 0.5)
        normed = reference.rms_norm(reference.exact(x), reference.exact(gain), 0.5)
        assert reference.error(result["parts"][0], normed) < TOLERANCE
        assert reference.error(result["sum"], reference.exact(x) + normed @ MATRIX.T) < TOLERANCE


def test_write_and_decode(device):
    lib = km.load(FIXTURE, device=device)
    (k, v), q = randn(F16, 2, 6, 1, 16), randn(F16, 1, 2, 16)
    caches = torch.zeros(2, 3, 4, 1, 16, dtype=F16, device=device)
    slots, table, lengths = (torch.tensor(n).int() for n in ([8, 9, 10, 11, 0, 1], [[2, 0]], [6]))

    def call(entry, *args):
        result = lib[entry](*(tensor.to(device) for tensor in args))
        km.check_errors()
        return result

    call("write", k, v, *caches, slots)
    shares = (q[0].double() @ k[:, 0].double().T / 4).softmax(-1)
    result = call("decode", q, *caches, table, lengths)
    assert reference.error(result[0], shares @ v[:, 0].double()) < TOLERANCE
    with pytest.raises(km.ArgumentError, match="write_kv: slots: expected"):
        call("write", k, v, *caches, slots + 4)
