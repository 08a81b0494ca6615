"""Two sequences in one slot would race for its state, so that is an error."""

import pytest
import torch
from harness import error_of, for_cases, on

import kernmill as km

SHARED = "slots: expected each sequence to have its own"


@on("host", "emulated")
@for_cases("causal_conv1d-bfloat16", "selective_scan-float32", "gated_delta_rule-bfloat16")
def test_a_shared_slot_is_reported_unless_one_sequence_is_empty(case, backend):
    args = next(case.calls())
    slots, empty = args["slots"], args["query_start"].diff().tolist().index(0)
    slots[empty] = slots[0]
    assert error_of(backend, case.op, args) < case.bound
    slots[-1] = slots[0]
    with pytest.raises(km.ArgumentError, match=f"{case.op}: {SHARED}"):
        backend(case.op, args)


@on("host", "emulated")
def test_so_is_one_among_more_rows_than_a_block_has_threads(backend):
    x, slots = torch.randn(300, 1, 8), torch.randperm(300)
    args = {"x": x, "weight": torch.randn(8, 2), "states": torch.randn(300, 8, 1), "slots": slots}
    assert error_of(backend, "causal_conv1d", args) < 1e-5
    slots[299] = slots[43]
    with pytest.raises(km.ArgumentError, match=SHARED):
        backend("causal_conv1d", args)


@on("host", "emulated")
@for_cases("_scan_in_place")
def test_sequences_may_resume_from_one_cached_state_unless_one_writes_it(case, backend):
    args = next(case.calls())
    table, initial, first = (args[n] for n in ("slot_table", "initial_column", "first_column"))
    assert initial[0] < first[0] and initial[4] < first[4] and args["has_state"][[0, 4]].all()
    table[4, initial[4]] = table[0, initial[0]]
    backend(case.op, args)
    table[4, initial[4]] = table[0, first[0]]
    with pytest.raises(km.ArgumentError, match=SHARED):
        backend(case.op, args)
