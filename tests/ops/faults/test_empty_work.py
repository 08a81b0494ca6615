"""Softmaxes over no keys, and calls without tokens."""

import math

import pytest
import torch
from harness import error_of, for_cases, on
from torch.nn.functional import scaled_dot_product_attention

import kernmill as km
from kernmill._conformance import measure, prepare
from kernmill._conformance.cases import BF16, F16, MIXED, TOLERANCE, paged_attention, randn


@on("host", "emulated")
def test_a_query_that_sees_no_key_gives_zeros(backend):
    """Its key is on a page of padding, or before the first key, or it has none."""
    (k_cache, v_cache), q = randn(F16, 2, 1, 1, 1, 2), randn(F16, 4, 1, 2)
    batch = {
        "block_table": torch.tensor([[-1], [0], [0], [0]]),
        "seq_lens": torch.tensor([1, 1, 0, 1]),
        "first_key": torch.tensor([0, 1, 0, 0]),
    }
    args = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "return_lse": True}
    out, lse = backend("paged_attention", args | batch)
    assert not out[:3].any() and (lse[:3] == -math.inf).all()
    assert torch.equal(out[3], v_cache[0, 0]) and lse[3].isfinite().all()


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
@pytest.mark.parametrize("additive", [False, True])
def test_so_does_torchs_attention_in_generated_code(additive):
    attend = km.jit(lambda q, k, v, mask: scaled_dot_product_attention(q, k, v, mask))
    q, k, v = (torch.randn(2, 1, 1, 2) for _ in range(3))
    mask = torch.tensor([False, True]).view(2, 1, 1, 1)
    out = attend(q, k, v, torch.where(mask, 0, -math.inf) if additive else mask)
    assert torch.equal(out, v * mask)


@on("host", "emulated")
def test_prefill_without_queries_or_sequences_or_a_cache(backend):
    [args] = paged_attention(BF16, 4, 1, 128, 16, MIXED[1:2])
    q, starts, table = args["q"], args["query_start"], args["block_table"]
    no_keys = {"block_table": table[:, :0], "seq_lens": 0 * args["seq_lens"]}
    for nothing in (
        {"q": q[:0], "query_start": 0 * starts},
        {"query_start": starts[:1], "block_table": table[:0], "seq_lens": starts[:0]},
        no_keys | {name: args[name][:0] for name in ("k_cache", "v_cache")},
    ):
        shape = (args | nothing)["q"].shape
        out = backend("paged_attention", args | nothing | {"out": torch.ones(shape, dtype=BF16)})
        assert out.shape == shape and not out.any()
    assert error_of(backend, "paged_attention", args) < TOLERANCE[BF16]


@on("host")
@for_cases(
    *("write_kv", "_split_attention", "causal_conv1d", "selective_scan"),
    *("gated_delta_rule-bfloat16", "fused_experts-bfloat16-136", "rms_norm"),
)
def test_the_call_after_an_empty_one_is_right(case, backend):
    first, *_, empty = case.calls()
    assert any(torch.is_tensor(value) and not value.numel() for value in empty.values())
    for args in (empty, first):
        expected = prepare.answers(case, args)
        for name, actual in (args | {"out": backend(case.op, args)}).items():
            if name in expected:
                measure.compare(name, actual, expected[name], case.bound)


@on("host", "emulated")
@for_cases("write_kv", "_write_split", "_write_scaled_latent", "_copy_blocks")
def test_a_write_to_a_cache_without_blocks_is_not_dropped_in_silence(case, backend):
    args = next(case.calls())
    args |= {name: value[:0] for name, value in args.items() if name.endswith("cache")}
    indices = "slots" if "slots" in args else "pairs"
    backend(case.op, args | {indices: torch.full_like(args[indices], -1)})
    with pytest.raises(km.ArgumentError, match=f"{indices}: expected -1 or a"):
        backend(case.op, args)
