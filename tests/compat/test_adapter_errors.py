"""What an adapter says when it trips over its arguments before an op has seen them."""

import pytest
import torch

import kernmill as km
from kernmill import ops
from kernmill.compat import vllm

X, ONE = torch.ones(2, 4), torch.ones(1)


def test_a_wrong_type_is_named():
    with pytest.raises(
        km.ArgumentError, match=r"^rms_norm: input: expected a torch tensor, got No"
    ):
        vllm.rms_norm(X, None, X[0], 1e-6)


def test_a_wrong_rank_lists_the_arguments():
    vllm.register()
    for function in vllm.dynamic_scaled_int8_quant, torch.ops._C.dynamic_scaled_int8_quant:
        with pytest.raises(km.ArgumentError, match=r"int8_quant: .* out=i8\[2, 4\], input=f32\[\]"):
            function(X.char(), X[0, 0], ONE)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyError])
def test_other_errors_pass_as_they_are(error, monkeypatch):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(ops, "rms_norm", fail)
    with pytest.raises(error):
        vllm.rms_norm(X, X, X[0], 1e-6)
    with pytest.raises(TypeError, match=r"missing .* argument: 'epsilon'"):
        vllm.rms_norm(X, X, X[0])


def test_torch_compile_sees_through_an_adapter():
    x, out = torch.randn(7, 400).bfloat16(), torch.zeros(2, 7, 200).bfloat16()
    vllm.silu_and_mul(out[0], x)
    torch.compile(vllm.silu_and_mul.__wrapped__, backend="eager", fullgraph=True)(out[1], x)
    assert torch.equal(*out) and out.any()
