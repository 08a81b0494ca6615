"""The primitives, and the microkernels among them, on other machines."""

import backends
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill.runtime.artifact.archive import Artifact

pytestmark = pytest.mark.targets


def generated(x, n):
    """Has f64 arithmetic, 16-bit roundings, 64-bit division, a gather and the sign of a zero."""
    floats = x.sin() + x.abs().pow(x).atan() + x.round().copysign(x.fmod(1.5)) + x.erf().log1p()
    return floats.half().bfloat16() + x.flip(1).softmax(1), n // (n - 9) + x.argmax(), x * 1e-40


def called(x, n):
    return x.cumsum(1), x.topk(70).indices, x.sum(0), x.index_add(1, n, x[:, :3]), n.cumprod(0)


def build(function, target, folder):
    spec = {"kernels": {"f": {"op": function, "x": "f32[rows, 300]", "n": "i64[3]"}}}
    return km.compile(spec, targets=[target], out=folder)[0]


def arguments():
    return torch.randn(40, 300), torch.tensor([7, 2, 7])


@pytest.mark.parametrize("target", backends.TIERS)
def test_every_tier_of_this_cpu_gives_torchs_results(target, tmp_path):
    x, n = arguments()
    floats, integers, subnormal = km.load(build(generated, target, tmp_path)).f(x, n)
    expected = generated(x, n)
    assert_close(floats, expected[0], rtol=2**-7, atol=1e-3)  # A step of bf16.
    assert torch.equal(integers, expected[1]) and torch.equal(subnormal, expected[2])


@pytest.mark.parametrize(
    "target", ["arm-neon", "riscv64", "cuda-sm80", "hip-gfx942", "hip-gfx1100"]
)
def test_they_build(target, tmp_path):
    both = lambda x, n: (*generated(x, n), *called(x, n))  # noqa: E731
    assert "f" in Artifact.read(build(both, target, tmp_path)).manifest.entries
