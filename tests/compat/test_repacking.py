"""The copies that adapters keep of raw weights."""

import gc
import weakref

import pytest
import torch

import kernmill as km
from kernmill import compat
from kernmill.compat._weights import packed


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def test_a_weight_is_packed_once_until_it_changes_or_is_freed():
    builds = []

    def build(b, sb):
        builds.append(1)
        return km.formats.from_int8(b.T, sb)

    b, sb = codes(48, 256), torch.rand(48)
    assert packed(build, b.T, sb) is packed(build, b.T, sb) and len(builds) == 1
    for change in (lambda: b[-1].zero_(), lambda: sb.mul_(2), lambda: b.data.copy_(codes(48, 256))):
        change()
        assert torch.equal(packed(build, b.T, sb).dequantize(), b * sb[:, None])
    assert len(builds) == 4
    gc.disable()
    try:
        watched = weakref.ref(packed(build, b.T, sb)), weakref.ref(b.untyped_storage())
        b = None
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("shape", "shard"),
    [((640, 128), slice(630, None)), ((128, 640), (..., slice(300, 310))), ((200, 16, 32), 77)],
    ids=["rows", "columns", "expert"],
)
def test_a_shard_that_torch_does_not_see_loaded_is_noticed(shape, shard):
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            weight = codes(*shape)
            packed(km.formats.from_int8, weight, one := torch.ones(1))
            weight.data[shard] += 1
            assert torch.equal(
                packed(km.formats.from_int8, weight, one).dequantize(), weight.float()
            )


def test_writes_beside_a_weight_do_not_repack_it():
    both, builds = codes(64, 16, 2), []
    for _ in range(2):
        packed(builds.append, both[..., 0].data)
        both.data[..., 1] += 1
    assert len(builds) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_change_counts_once_it_is_announced(device, gpu):
    if device == "cuda":
        gpu.compiled()
    weight, one = codes(48, 256).to(device), torch.ones(1, device=device)
    buffers = packed(km.formats.from_int8, weight, one).buffers
    weight.data[0, -1] += 1
    compat.weights_changed()
    again = packed(km.formats.from_int8, weight, one)
    assert torch.equal(again.dequantize(), weight.float())
    assert again.buffers is buffers  # A captured graph reads those.


def test_repacking_at_every_call_warns():
    b, sb = codes(48, 256), torch.rand(48)
    for weight in (lambda: b[:, :64].contiguous()), (lambda: b.add_(1)[:, :80]):
        with pytest.warns(km.SlowPathWarning, match="repacked again and again"):
            for _ in range(101):
                packed(km.formats.from_int8, weight(), sb)
