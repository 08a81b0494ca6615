"""vLLM's cache ops, against torch's indexing."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import kernmill as km
from kernmill._conformance.cases import BF16, E4M3, F16, randn
from kernmill.compat import vllm
from kernmill.runtime.drivers import devices
from kernmill.targets import TARGETS

FP8 = {"fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": torch.float8_e5m2}
ONE = torch.tensor(1.0)
SLOTS = torch.tensor([37, -1, 0, 15, -16, 63, 38])
REAL = SLOTS >= 0
BLOCKS, OFFSETS = SLOTS[REAL] // 16, SLOTS[REAL] % 16


def stored(x, kind, scale):
    if kind == "auto":
        return x
    limit = torch.finfo(FP8[kind]).max
    return (x.float() / scale).clamp(-limit, limit).to(FP8[kind]).view(torch.uint8)


def cache(kind, *shape):
    return stored(randn(BF16, *shape), kind, 1)


def keys_and_values(size=128):
    """Slices of one projection, with more rows than there are slots."""
    return (
        (randn(BF16, 9, 6, size) * 10.0 ** torch.arange(-4, 5)[:, None, None])
        .to(BF16)
        .split(2, 1)[1:]
    )


@pytest.mark.parametrize("kind", ["auto", "fp8_e5m2"])
def test_reshape_and_cache(call, kind):
    (k, v), piece = keys_and_values(), 8 if kind == "auto" else 16
    caches = cache(kind, 4, 2, 128 // piece, 16, piece), cache(kind, 4, 2, 128, 16)
    keys, values = (c.clone() for c in caches)
    keys[BLOCKS, :, :, OFFSETS] = stored(k[:7][REAL], kind, 0.03).unflatten(2, (-1, piece))
    values[BLOCKS, :, :, OFFSETS] = stored(v[:7][REAL], kind, 1)
    for slots in (SLOTS, SLOTS[:0]):
        call(vllm.reshape_and_cache, k, v, *caches, slots, kind, ONE * 0.03, ONE)
        assert torch.equal(caches[0], keys) and torch.equal(caches[1], values)


@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_reshape_and_cache_flash_into_head_major_storage(call, kind):
    rows, scales = keys_and_values(), [torch.tensor([0.03, 5.0]), torch.tensor([0.5])]
    both = cache(kind, 4, 2, 2, 16, 128).transpose(2, 3)
    expected = both.clone()
    for side, (x, scale) in enumerate(zip(rows, scales, strict=True)):
        expected[BLOCKS, side, OFFSETS] = stored(x[:7][REAL], kind, scale[:, None])
    for slots in (SLOTS, SLOTS[:0]):
        call(vllm.reshape_and_cache_flash, *rows, *both.unbind(1), slots, kind, *scales)
        assert torch.equal(both, expected)


@pytest.mark.parametrize("kind", ["auto", "fp8_e4m3", "fp8_ds_mla"])
def test_concat_and_cache_mla(call, kind):
    rows = randn(BF16, 8, 576)
    if kind == "fp8_ds_mla":
        runs = rows[:, :512].float().view(8, 4, 128)
        scales = runs.abs().amax(2, keepdim=True) / 448
        parts = stored(runs, "fp8", scales), scales, rows[:, 512:].contiguous()
        entries = torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)
    else:
        entries = stored(rows, kind, 0.02)
    kv_cache = entries.new_ones(4, 16, entries.shape[1])
    expected = kv_cache.index_put((BLOCKS, OFFSETS), entries[:7][REAL])
    for slots in (SLOTS, SLOTS[:0]):
        call(vllm.concat_and_cache_mla, *rows.split(512, 1), kv_cache, slots, kind, ONE * 0.02)
        assert torch.equal(kv_cache, expected)


def test_copy_blocks(call):
    layers = randn(BF16, 2, 2, 9, 2, 16, 72).transpose(3, 4)
    pairs, expected = torch.tensor([[0, 3], [0, 4], [3, 5], [7, 8], [1, 0]]), layers.clone()
    for source, destination in pairs.tolist():
        expected[:, :, destination] = expected[:, :, source]
    for mapping in (pairs, pairs[:0]):
        call(vllm.copy_blocks, list(layers[:, 0]), list(layers[:, 1]), mapping)
        assert torch.equal(layers, expected)


@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2"])
def test_convert_fp8_takes_every_number_there_and_back(call, kind):
    every = torch.arange(-(2**15), 2**15).short().view(F16).view(4, 4, 16, 256).transpose(1, 2)
    codes, back = torch.empty_like(every, dtype=torch.uint8), torch.empty_like(every)
    call(vllm.convert_fp8, codes, every, 0.75, kind)
    call(vllm.convert_fp8, back, codes, 0.75, kind)
    expected = stored(every, kind, 0.75).view(FP8[kind]).float()
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(codes.view(FP8[kind]).float(), expected, **exactly)
    torch.testing.assert_close(back, (expected * 0.75).half(), **exactly)


@pytest.mark.gpu
@pytest.mark.parametrize("places", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")], ids=str)
def test_swap_blocks(gpu, places):
    gpu.compiled()
    source, destination = (randn(F16, 9, 2, 16, 8).to(place)[:, 1] for place in places)
    pairs, expected = [[0, 3], [1, 4], [2, 5], [-1, 0], [8, 4]], destination.cpu().clone()
    expected[3:6] = source[[0, 8, 2]].cpu()
    vllm.swap_blocks(source, destination, 256, torch.tensor(pairs))
    with pytest.raises(km.ArgumentError, match=r"no such blocks as \[9, 1\]"):
        vllm.swap_blocks(source, destination, 256, torch.tensor([[0, 0], [9, 1]]))
    torch.cuda.synchronize()
    assert torch.equal(destination.cpu(), expected)
    vllm.register()
    args = source.clone(), destination.clone(), 256, torch.tensor(pairs)
    torch.library.opcheck(torch.ops._C_cache_ops.swap_blocks, args)


def test_bad_arguments_are_refused():
    (k, v), flash = keys_and_values(), randn(BF16, 2, 4, 16, 2, 128)
    with pytest.raises(km.ArgumentError, match="got both on the host"):
        vllm.swap_blocks(*flash, 8192, torch.tensor([[0, 1]]))
    with pytest.raises(km.UnsupportedError, match=r"kv_cache_dtype: expected one of .*'fp8_inc'"):
        vllm.reshape_and_cache_flash(k, v, *flash, SLOTS, "fp8_inc", ONE, ONE)
    with pytest.raises(km.ArgumentError, match="expected a cache of bytes"):
        vllm.reshape_and_cache_flash(k, v, *flash, SLOTS, "fp8", ONE, ONE)
    with pytest.raises(km.ArgumentError, match="slots: expected -1 or a slot"):
        vllm.reshape_and_cache_flash(k, v, *flash, SLOTS + 1, "auto", ONE, ONE)
    with pytest.raises(km.ArgumentError, match="pairs: expected -1 or a block"):
        vllm.copy_blocks([flash[0]], [flash[1]], torch.tensor([[0, 4]]))
    before, keys, values = (
        flash.clone(),
        [flash[0], flash[1, :2]],
        [flash[1, 2:].repeat(2, 1, 1, 1)] * 2,
    )
    with pytest.raises(km.ArgumentError, match="layer 1: expected as many blocks"):
        vllm.copy_blocks(keys, values, torch.tensor([[0, 1]]))
    assert torch.equal(flash, before)
    odd = randn(BF16, 4, 2, 12, 16, 8), randn(BF16, 4, 2, 100, 16)
    with pytest.raises(km.ArgumentError, match=r"heads of 100.*use the flash layout"):
        vllm.reshape_and_cache(*keys_and_values(100), *odd, SLOTS, "auto", ONE, ONE)


def test_a_cache_that_means_other_numbers_is_refused(monkeypatch):
    k, v = keys_and_values()
    for dtype in torch.float8_e4m3fnuz, torch.float8_e5m2:
        caches = torch.zeros(2, 4, 16, 2, 128, dtype=dtype)
        with pytest.raises(km.ArgumentError, match="expected a cache of bytes for fp8"):
            vllm.reshape_and_cache_flash(k, v, *caches, SLOTS, "fp8", ONE, ONE)

    monkeypatch.setattr(devices, "target_of", lambda device: TARGETS["hip-gfx942"])
    with FakeTensorMode(allow_non_fake_inputs=True):
        codes = torch.empty(4, 16, 2, 128, dtype=torch.uint8, device="cuda")
        with pytest.raises(km.UnsupportedError, match="caches of bytes are fnuz"):
            vllm.reshape_and_cache_flash(k, v, codes, codes, SLOTS, "fp8", ONE, ONE)
        with pytest.raises(km.UnsupportedError, match="caches of bytes are fnuz"):
            vllm.convert_fp8(torch.empty_like(codes, dtype=F16), codes, 1.0, "auto")
