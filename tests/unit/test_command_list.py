"""CPU calls that are replayed from a command list."""

import threading

import pytest
import torch
from torch.testing import assert_close

from kernmill import ops
from kernmill._conformance import cases
from kernmill._conformance.cases import BF16, F32
from kernmill.runtime.executors import vm


@pytest.fixture
def bindings(monkeypatch):
    """Lists each call that goes through IREE."""
    made, bind = [], vm.Module.bind
    monkeypatch.setattr(vm.Module, "bind", lambda *args: made.append(args) or bind(*args))
    return made


def test_new_addresses_and_floats_need_no_new_recording(bindings):
    rows, weight = torch.randn(6, 17, 576), torch.randn(576)
    for eps, x in enumerate(rows):
        expected = torch.nn.functional.rms_norm(x, (576,), weight, eps + 0.5)
        assert_close(ops.rms_norm(x, weight, eps=eps + 0.5), expected)
    assert len(bindings) == 1


def test_another_thread_plays_it_with_scratch_of_its_own(bindings):
    args = next(cases.fused_experts(BF16, 136, 64, tokens=[171]))
    results = [ops.fused_experts(**args)]
    thread = threading.Thread(target=lambda: results.append(ops.fused_experts(**args)))
    thread.start()
    thread.join()
    assert len(bindings) == 1 and torch.equal(*results)


def test_integers_are_no_part_of_a_later_call():
    args = next(cases.paged_attention(F32, 7, 1, 72, 1, [[30]], **cases.ALL_OPTIONS))
    wide, narrow, again = (ops.paged_attention(**args | {"window": n})[0] for n in (40, 2, 40))
    assert torch.equal(wide, again) and not torch.allclose(wide, narrow)
