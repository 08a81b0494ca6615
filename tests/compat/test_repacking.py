"""Adapters read a weight as it is at each call, keep nothing, and say when that is slow."""

import gc
import warnings
import weakref

import gguf
import pytest
import torch

import kernmill as km
from kernmill import ops
from kernmill._conformance import packers, reference
from kernmill._conformance.cases import BF16, E4M3, F16, randn
from kernmill.compat import _encodings, _weights, sglang, vllm
from kernmill.compat._weights import Stored
from kernmill.runtime.dtypes import WeightType

N, K = 48, 256
ONE = torch.ones(1)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def ggml(name):
    data, values = packers.ggml(name, 2, 20, 512)
    return _encodings.ggml_encoding(data, gguf.GGMLQuantizationType[name].value, 2, 20, 512), values


def fp8_in_blocks():
    weight, scales = randn(E4M3, 40, 1100), torch.rand(9, 2).T
    values = weight.float() * torch.kron(scales.contiguous(), torch.ones(32, 128))[:40, :1100]
    return _encodings.byte_encoding(weight, scales, (32, 128)), values


def gptq_of_3_bits():
    tensors, values = packers.gptq(32, 96, torch.arange(96) // 16, 3)
    order = torch.randperm(96).view(6, 16).argsort().add(torch.arange(0, 96, 16)[:, None]).flatten()
    parts = dict.fromkeys(("codes", "high"), Stored(tensors["qweight"], "gptq", {"order": order}))
    parts["scales"] = Stored(tensors["scales"], "columns")
    parts["zeros"] = Stored(tensors["qzeros"], "columns", {"offset": 1})
    return (WeightType("int3", (32, 96), 16, False, "f16"), parts), values[:, order]


def nvfp4():
    pairs, scales = torch.randint(256, (130, 40), dtype=torch.uint8), randn(E4M3, 130, 5)
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, 3, 0, 126))
    swizzled = padded.view(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).reshape(256, 8)
    values = km.formats.from_nvfp4(pairs, scales, weight_scale_2=0.5).dequantize()
    return _encodings.fp4_encoding(pairs, swizzled, ONE / 2), values


ENCODINGS = {
    "fp8": fp8_in_blocks,
    "gptq": gptq_of_3_bits,
    "nvfp4": nvfp4,
    **{name: lambda name=name: ggml(name) for name in ("MXFP4", "Q3_K", "Q5_K", "Q6_K")},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("backend", "layout"),
    [("host", "panel16.v1"), ("emulated", "mma16.v1"), ("definition", "mma16.v1")],
    indirect=["backend"],
)
def test_repacking_loses_nothing(backend, layout, encoding, monkeypatch):
    def repack(*args, **options):
        names = "data", "packed", "weight", "part", "source"
        with monkeypatch.context() as inner:
            inner.setattr(ops, "_repack", real)
            backend("_repack", dict(zip(names, args, strict=True)) | options)

    real, (stored, values) = ops._repack, ENCODINGS[encoding]()
    monkeypatch.setattr(ops, "_repack", repack)
    monkeypatch.setattr(_weights, "layout_on", lambda tensor: layout)
    assert torch.equal(_weights.weight_of(*stored).dequantize(), values)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_torch_does_not_count_is_seen(mode, rows):
    with mode():
        a, b, out = codes(rows, K).fill_(1), codes(N, K).zero_(), torch.empty(rows, N, dtype=F16)
        scales, bias = torch.ones(1, N), torch.zeros(N, dtype=F16)
        for write, expected in (b.data[7, 99:100], 3), (scales.data[0, 7:8], 9):
            vllm.cutlass_scaled_mm(out, a, b.T, ONE, scales, bias)
            write.fill_(3)
            vllm.cutlass_scaled_mm(out, a, b.T, ONE, scales, bias)
            assert out[:, 7].eq(expected).all() and out.sum() == rows * expected


def test_a_call_keeps_no_tensor():
    def held():
        return {id(t) for t in gc.get_objects() if type(t) is torch.Tensor}

    def multiply():
        weight, x, scales = codes(N, K), randn(BF16, 9, K), torch.rand(N)
        for form in weight, sglang.convert_weight_packed.__wrapped__(weight):
            sglang.int8_scaled_mm_with_quant.__wrapped__(x, form, scales, None, BF16, True)
        return [weakref.ref(t.untyped_storage()) for t in (weight, form, x, scales)]

    multiply()
    gc.collect()
    gc.disable()
    try:
        before = held()
        assert not any(watched() for watched in multiply()) and held() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("engine", [vllm, sglang], ids=["vllm", "sglang"])
def test_a_packed_weight_is_read_in_place_and_a_raw_one_warns(engine):
    weight, x, scales = codes(1024, 1024), randn(BF16, 2, 1024), torch.rand(1024)
    packed, rest = engine.convert_weight_packed(weight), (scales, None, BF16, True)
    assert (packed.dtype, len(packed), packed.nbytes) == (weight.dtype, 1024, weight.nbytes)
    assert _encodings.byte_weight(packed, scales).buffers[0].data_ptr() == packed.data_ptr()
    with warnings.catch_warnings():
        warnings.simplefilter("error", km.SlowPathWarning)
        y = engine.int8_scaled_mm_with_quant(x, packed, *rest)
    assert reference.error(y, x.double() @ weight.double().T * scales) < reference.INT8_ACTIVATIONS
    with pytest.warns(km.SlowPathWarning, match="repacked at each call"):
        assert torch.equal(engine.int8_scaled_mm_with_quant(x, weight, *rest), y)


def test_a_weight_that_was_packed_on_another_device_keeps_its_values(monkeypatch):
    weight, scales = codes(N, K), torch.rand(N)
    with monkeypatch.context() as patch:
        patch.setattr(_encodings, "layout_on", lambda tensor: "mma16.v1")
        packed = _encodings.convert_weight_packed(weight)
    values = _encodings.byte_weight(packed, scales).dequantize()
    assert torch.equal(values, weight * scales[:, None])
    with pytest.raises(km.ArgumentError, match="weight: expected the packed codes"):
        _encodings.byte_weight(weight.view(N, 2, -1), scales)


def test_a_refused_shuffle_leaves_the_weight():
    weight = torch.randint(2**31, (K // 8, 32), dtype=torch.int32)
    before = weight.clone()
    with pytest.raises(km.ArgumentError, match="q_perm: expected no indices, or a permutation"):
        vllm.gptq_shuffle(weight, torch.arange(K).int() // 2, 4)
    assert torch.equal(weight, before)
