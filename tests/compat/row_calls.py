"""Calls an adapter on either device, with tensors that a test keeps on the CPU."""

import pytest
import torch

import kernmill as km

# The engines' own tolerances, as (atol, rtol).
VLLM = {torch.float32: (1e-5, 1.3e-6), torch.float16: (1e-3, 1e-3), torch.bfloat16: (1e-3, 1.6e-2)}
SGLANG = {torch.float16: (1e-3, 1e-3), torch.bfloat16: (1e-2, 1e-2)}


def close(actual, expected, tolerance):
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual, expected, atol=tolerance[0], rtol=tolerance[1])


def sliced(dtype, *shape, scale=1.0):
    """Random rows that start one element into their storage, and have gaps between them."""
    return (torch.randn(*shape[:-1], shape[-1] + 3) * scale).to(dtype)[..., 1:-2]


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Caller:
    """Whole storages go to the GPU and back, so views keep their neighbours."""

    def __init__(self, gpu):
        self.gpu = gpu

    def __call__(self, adapter, *args):
        if not self.gpu:
            return adapter(*args)
        storages = {}

        def move(tensor):
            key = tensor.untyped_storage()._cdata
            _, moved = storages.setdefault(
                key, (_bytes(tensor), _bytes(tensor).to(self.gpu.device))
            )
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return moved.new_empty(0, dtype=tensor.dtype).set_(moved.untyped_storage(), *layout)

        result = adapter(*(move(a) if isinstance(a, torch.Tensor) else a for a in args))
        self.gpu.compiled()
        for own, moved in storages.values():
            own.copy_(moved)
        km.check_errors()
        return None if result is None else result.cpu()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def call(request):
    return Caller(request.getfixturevalue("gpu") if request.param == "cuda" else None)
