"""Asking which kernel ran. test_errors.py has the slow path's warning and strict mode."""

import pytest
import torch

import kernmill as km
from kernmill import ops
from kernmill.compat import vllm


def kernels_for(call):
    return [choice for choice in km.kernels_used() if choice.call == call]


def test_an_adapters_kernel_is_listed_once_it_has_been_called():
    call = "gated_activation(f32[rows0, 22])"
    assert not kernels_for(call)
    for rows in (3, 4):
        vllm.silu_and_mul(torch.empty(rows, 11), torch.ones(rows, 22))
    [choice] = kernels_for(call)
    assert (choice.kernel, choice.tier, choice.slow) == ("rows", "tuned", False)


def test_a_slow_kernel_is_listed_with_its_reasons_unless_it_was_refused(monkeypatch):
    x, weight = torch.ones(2, 30), km.quantize(torch.ones(8, 30), "int8", group=10)
    before = km.kernels_used()
    monkeypatch.setenv("KERNMILL_STRICT", "1")
    with pytest.raises(km.UnsupportedError, match="group"):
        ops.linear(x, weight)
    assert km.kernels_used() == before
    monkeypatch.delenv("KERNMILL_STRICT")
    with pytest.warns(km.SlowPathWarning, match="group"):
        torch.testing.assert_close(ops.linear(x, weight), x @ weight.dequantize().T)
    [choice] = set(km.kernels_used()) - set(before)
    assert (choice.kernel, choice.tier, choice.slow) == ("plain", "portable", True)
    assert "group" in dict(choice.passed_over)["vector"]
