"""`km.quantize` and `km.Weight`."""

import copy
import io
import pickle

import backends
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kernmill as km
from kernmill import ops


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [None, 32, 7, 1000])
@pytest.mark.parametrize(("name", "bits"), [(f"int{n}", n) for n in (2, 3, 4, 5, 6, 8)])
def test_no_value_moves_by_more_than_half_a_step(name, bits, group, symmetric):
    dense = torch.randn(2, 19, 101) * torch.logspace(-6, 6, 19)[:, None]
    dense[0, 0], dense[0, 1], dense[0, 2] = 0, dense[0, 1].abs(), -dense[0, 2].abs()
    weight = km.quantize(dense, name, group=group, symmetric=symmetric)
    restored = weight.dequantize()
    parts = (tensor.split(group or 101, -1) for tensor in (dense, restored))
    for exact, rounded in zip(*parts, strict=True):
        low, high = exact.amin(-1).clamp(max=0), exact.amax(-1).clamp(min=0)
        largest = torch.maximum(high, -low)
        step = largest / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
        # A scale is rounded up to bf16, which has 8 significant bits.
        assert ((rounded - exact).abs().amax(-1) <= step / 2 * (1 + 2**-7)).all()
    assert torch.equal(weight.to("cpu").dequantize(), restored), "packing changed the values"


def test_a_reduced_range_has_seven_bits_and_survives_storing_and_joining():
    dense, x = torch.randn(19, 101), torch.randn(30, 101)
    weight = through_torch_save(km.quantize(dense, "int8", reduce_range=True).to("cpu"))
    step = dense.abs().amax(1) / 63
    assert ((weight.dequantize() - dense).abs().amax(1) <= step / 2 * (1 + 2**-7)).all()
    both = km.formats.cat([weight, weight[:3]])
    assert "reduce_range" in both.descriptor
    assert not km.formats.cat([weight, km.quantize(dense, "int8")])._type.reduce_range
    x = (x * 30).round().clamp(-127, 127).index_fill(1, torch.tensor(0), 127)
    run = backends.cpu("x86-generic")
    y = run("linear", {"x": x, "weight": both, "act_quant": "int8"})
    assert_close(y, x @ both.dequantize().T, atol=1e-3, rtol=1e-5)


def test_a_weight_describes_itself():
    weight = km.quantize(torch.randn(32, 256, dtype=torch.bfloat16), "int4", group=128)
    facts = weight.format, weight.shape, weight.group, weight.symmetric, weight.device
    assert facts == ("int4", (32, 256), 128, True, "cpu")
    assert weight.nbytes == sum(b.nbytes for b in weight.buffers) == 32 * 256 // 2 + 32 * 2 * 2
    assert weight.dequantize().dtype == torch.float32


def test_numpy_strided_and_trainable_sources_give_the_same_weight():
    dense = torch.randn(20, 64)
    expected = km.quantize(dense, "int8").dequantize()
    for source in (dense.numpy(), dense.T.contiguous().T, torch.nn.Parameter(dense)):
        restored = km.quantize(source, "int8").dequantize()
        assert isinstance(restored, np.ndarray) == isinstance(source, np.ndarray)
        assert torch.equal(torch.as_tensor(restored), expected)


def test_to_packs_in_place_or_makes_a_meta_weight():
    weight = km.quantize(torch.randn(20, 64), "int4", group=32)
    meta = weight.to("meta")
    assert (meta.device, meta.shape, meta.nbytes) == ("meta", weight.shape, weight.nbytes)
    assert meta.dequantize().is_meta and weight.layout == "plain"
    assert weight.to(torch.device("cpu")) is weight and weight.layout != "plain"
    with pytest.raises(km.ArgumentError, match="no values to move"):
        meta.to("cpu")
    with pytest.raises(km.ArgumentError, match=r"device: expected .*got 'gpu'"):
        weight.to("gpu")


def through_torch_save(weight):
    torch.save(weight, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    "duplicate", [lambda w: pickle.loads(pickle.dumps(w, 5)), copy.deepcopy, through_torch_save]
)
def test_a_stored_weight_keeps_its_layout_and_values(duplicate, convert, packed):
    x, dense = convert(torch.randn(3, 576)), convert(torch.randn(50, 576) / 24)
    weight = km.quantize(dense, "int4", group=128)
    twin = duplicate(weight.to("cpu") if packed else weight)
    assert twin.descriptor == weight.descriptor
    assert_close(ops.linear(x, twin), x @ weight.dequantize().T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": [[1.0]]}, "weight: expected a tensor, got list"),
        ({"weight": torch.ones(4)}, r"weight: expected shape \[N, K\] .*got \[4\]"),
        ({"weight": torch.ones(0, 4)}, r"weight: expected shape .*got \[0, 4\]"),
        ({"weight": torch.ones(4, 4).int()}, "weight: expected one of .*got i32"),
        ({"weight": torch.full((4, 4), torch.nan)}, "weight: expected finite values"),
        ({"weight": torch.full((4, 4), -torch.inf)}, "weight: expected finite values"),
        ({"format": "q4_k"}, "unknown format 'q4_k'"),
        ({"group": -1}, "group: expected a positive integer or None, got -1"),
        ({"symmetric": "no"}, "symmetric: expected True or False, got 'no'"),
        ({"reduce_range": True}, "reduce_range: expected False, unless for dense, symmetric int8"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(km.ArgumentError, match=message):
        km.quantize(**{"weight": torch.ones(4, 4), "format": "int4"} | change)
