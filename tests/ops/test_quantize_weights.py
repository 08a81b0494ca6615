"""The kernels that quantize and pack a weight give NumPy's bits."""

import pytest
import torch

import kernmill as km
from kernmill import _quantize
from kernmill._conformance.random_weights import random_weight
from kernmill.runtime.weight import pack

OPTIONS = [
    ("int4", {"group": 32}),
    ("int8", {"reduce_range": True}),
    ("int5", {"group": 128, "symmetric": False}),
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("iq4_nl", {}),
    *(pytest.param(f, {}, marks=pytest.mark.thorough) for f in ("fp8", "mxfp8", "nf4", "bnb_fp4")),
]


def same_bits(make, op, monkeypatch):
    expected = make()
    monkeypatch.setattr(_quantize, "LEAST_VALUES", 0)
    monkeypatch.setattr("kernmill.runtime.weights.layouts.encode", None)
    actual = make()
    assert any(op in used.call for used in km.kernels_used())
    assert actual.descriptor == expected.descriptor
    for ours, theirs in zip(actual.buffers, expected.buffers, strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def awkward():
    """With ties, zeros of both signs, and groups that are tiny, of one sign or empty."""
    weight = torch.randn(2, 21, 328) * 2.0 ** torch.randint(-9, 9, (2, 21, 1))
    weight[0, :4] = torch.randint(-24, 25, (4, 328)) / 4
    weight[1, :5] *= torch.tensor([0, -0.0, 2**-130, 2**-20, 1])[:, None]
    weight[1, 4].abs_()
    return weight.bfloat16()


@pytest.mark.parametrize(("format", "options"), OPTIONS)
def test_quantizing(format, options, monkeypatch):
    weight = awkward()
    same_bits(lambda: km.quantize(weight, format, **options), "_quantize_weight", monkeypatch)


@pytest.mark.parametrize(
    ("encoding", "layout"), [("q5_k", "panel16.v1"), ("act_order", "mma16.v1")]
)
def test_packing(encoding, layout, monkeypatch):
    plain = random_weight((2, 35, 301), encoding)
    copy = lambda: km.Weight(plain._type, plain.layout, plain.buffers)  # noqa: E731
    same_bits(lambda: pack(copy(), layout), "_lay_out", monkeypatch)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_large_weight_that_is_not_finite_is_refused(value):
    weight = torch.zeros(1024, 1024)
    weight[-1, -1] = value
    with pytest.raises(km.ArgumentError, match="expected finite values"):
        km.quantize(weight, "int8")


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "options"), OPTIONS)
def test_on_cuda(gpu, format, options, monkeypatch):
    gpu.compiled()
    if not _quantize.can_compile("cuda"):
        pytest.skip("these kernels are only built at their first use")
    weight = awkward().cuda()
    same_bits(lambda: km.quantize(weight, format, **options).to("cuda"), "_lay_out", monkeypatch)
