"""The engines' recurrent ops, against transformers and torch's convolution."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from tensors import ints
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import kernmill as km
from kernmill import ops
from kernmill._conformance.cases import BF16, F32, randn
from kernmill.compat import sglang, vllm

SDEF = {"atol": 1e-2, "rtol": 1e-2, "check_dtype": False}
CONV = {"atol": 5e-2, "rtol": 1e-2, "check_dtype": False}
SCAN = {"atol": 2e-3, "rtol": 6e-4}


def spans(starts):
    return enumerate(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


class Mamba:
    def __init__(self, *batch, tokens):
        self.u, self.delta, self.z = torch.randn(3, *batch, 24, tokens)
        self.B, self.C = torch.randn(2, *batch, 1, 16, tokens)
        self.A, (self.D, self.bias) = -torch.rand(24, 16), torch.randn(2, 24)

    def expected(self, span, gate=True):
        """The result and the last state, from zeros."""
        u, delta, z = (t[..., span] for t in (self.u, self.delta, self.z))
        u, delta, z = (t if t.dim() == 3 else t[None] for t in (u, delta, z))
        b, c = (t[..., span].reshape(len(u), 16, -1) for t in (self.B, self.C))
        return mamba_selective_scan(
            u, delta, self.A, b, c, self.D, z if gate else None, self.bias, True, True
        )

    def run(self, call, span, *rest, gate=True):
        """Gives what becomes of delta and z."""
        u, delta, z, b, c = (t[..., span] for t in (self.u, self.delta, self.z, self.B, self.C))
        delta, z = delta.clone(), z.clone() if gate else None
        call(vllm.selective_scan_fwd, u, delta, self.A, b, c, self.D, z, self.bias, True, *rest)
        return delta, z


def test_scan_of_a_batch_starts_from_zeros_and_can_resume(call):
    mamba, states = Mamba(2, tokens=90), torch.randn(2, 24, 16)
    y, last = mamba.expected(slice(None), gate=False)
    first, _ = mamba.run(call, slice(71), None, None, None, states, -1, gate=False)
    resume = None, None, torch.ones(2, dtype=torch.bool), states, -1
    rest = [mamba.run(call, span, *resume, gate=False)[0] for span in (slice(71, 90), slice(0))]
    assert_close((torch.cat([first, *rest], -1), states), (y, last), **SCAN)


def test_scan_of_packed_sequences_skips_padding(call):
    mamba, starts, slots = Mamba(tokens=80), ints(0, 3, 10, 80), ints(2, -1, 0)
    before = torch.randn(4, 24, 16)
    states = before.clone()
    delta, z = mamba.run(call, slice(None), starts, slots, None, states, -1)
    for s, span in spans(starts):
        if slots[s] < 0:
            assert_close((delta[:, span], z[:, span]), (mamba.delta[:, span], mamba.z[:, span]))
            continue
        (y, last), (plain, _) = mamba.expected(span), mamba.expected(span, gate=False)
        assert_close(
            (z[:, span], delta[:, span], states[slots[s]]), (y[0], plain[0], last[0]), **SCAN
        )
    assert torch.equal(states[1::2], before[1::2])


def test_scan_caches_a_state_after_each_block_and_resumes_from_one(call):
    mamba, states = Mamba(1, tokens=50), torch.zeros(6, 24, 16)
    table, yes = ints(5, 3, 0, 2)[None], torch.tensor([True])
    mamba.run(call, slice(40), None, table, ~yes, states, -1, 16, ints(0), ints(2), ints(0))
    for slot, end in (5, 16), (3, 32), (0, 40):
        assert_close(states[slot], mamba.expected(slice(end))[1][0], **SCAN)
    _, z = mamba.run(call, slice(32, 50), None, table, yes, states, -1, 16, *ints(2, 3, 1)[:, None])
    y, last = mamba.expected(slice(None))
    assert_close((z, states[2]), (y[..., 32:], last[0]), **SCAN)
    assert_close(states[0], mamba.expected(slice(48))[1][0], **SCAN)
    assert not states[1].any() and not states[4].any()


def convolved(x, weight, bias, history):
    """The result and the new state."""
    inputs = torch.cat([history, x], -1).float()
    y = functional.conv1d(inputs, weight.float()[:, None], bias.float(), groups=len(weight))
    return functional.silu(y), inputs[..., -3:]


@pytest.mark.parametrize("as_in_the_pool", [False, True])
def test_conv1d_of_packed_sequences_and_then_a_step(call, as_in_the_pool):
    weight, bias, before = randn(BF16, 1064, 4), randn(BF16, 1064), randn(BF16, 5, 1064, 3)
    before = before.mT.contiguous().mT if as_in_the_pool else before
    packed, states = sglang.causal_conv1d_weight_pack(weight), before.clone()
    x, starts, slots = randn(BF16, 90, 1100)[:, :1064].T, ints(0, 2, 70, 75, 90), ints(4, 1, -1, 0)
    resumes = torch.tensor([True, False, True, True])
    sequences = starts, slots, resumes
    y = call(sglang.causal_conv1d_fwd_cpu, x, packed, bias, states, *sequences, True, -1, True)
    for s, span in spans(starts):
        expected = convolved(x[:, span], weight, bias, before[slots[s]] * resumes[s])
        if slots[s] >= 0:
            assert_close((y[:, span], states[slots[s]]), expected, **CONV)
    assert not y[:, 70:75].any() and torch.equal(states[2:4], before[2:4])

    x, slots, before = randn(BF16, 3, 1064), ints(3, 1, -1), states.clone()
    y = call(sglang.causal_conv1d_update_cpu, x, states, packed, bias, True, None, slots, -1, True)
    expected = convolved(x[:2, :, None], weight, bias, before[slots[:2]])
    assert_close((y[:2, :, None], states[slots[:2]]), expected, **CONV)
    assert torch.equal(states[::2], before[::2])


def test_conv1d_of_a_batch(call):
    x, weight, bias = randn(BF16, 2, 21, 40).mT, randn(BF16, 40, 4), randn(BF16, 40)
    states = randn(BF16, 2, 40, 3)
    y = call(sglang.causal_conv1d_fwd_cpu, x, weight, bias, states, *[None] * 3, True, -1, False)
    assert_close((y, states), convolved(x, weight, bias, torch.zeros_like(states)), **CONV)


def recurred(q, k, v, g, beta, state):
    q, k, v = q.float().repeat_interleave(2, 2), k.float().repeat_interleave(2, 2), v.float()
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return qwen.torch_recurrent_gated_delta_rule(q, k, v, g, beta, initial_state=state, **options)


def test_delta_rule_in_chunks_and_then_a_step(call):
    (q, k), v = randn(BF16, 2, 1, 230, 2, 128), randn(BF16, 1, 230, 4, 96)
    (a, b), A_log, dt_bias = randn(BF16, 2, 230, 4), randn(F32, 4) - 2, randn(BF16, 4)
    g, beta = call(sglang.fused_gdn_gating_cpu, A_log, a, b, dt_bias)
    assert_close(g[0], -A_log.exp() * functional.softplus(a.float() + dt_bias))
    assert_close(beta[0], b.sigmoid())

    initial, starts = torch.randn(3, 4, 128, 96) / 4, ints(0, 150, 151, 230)
    inputs, kept = (q, k, v, g, beta), initial.clone()
    out, states = call(
        sglang.chunk_gated_delta_rule_cpu, *inputs, initial, True, starts, False, True
    )
    assert torch.equal(initial, kept)
    for s, span in spans(starts):
        expected = recurred(*(t[:, span] for t in inputs), initial[s, None])
        assert_close((out[:, span], states[s, None]), expected, **SDEF)

    before, slots, step = states.clone(), ints(2, 0, -1), (q[:, :3], k[:, :3], v[:, :3])
    update = sglang.fused_sigmoid_gating_delta_rule_update_cpu
    out = call(update, A_log, dt_bias, *step, a[:3], b[:3], states, slots, ints(0, 1, 2, 3), True)
    expected = recurred(*(t[0, :2, None] for t in inputs), before[slots[:2]])
    assert_close((out[0, :2, None], states[slots[:2]]), expected, **SDEF)
    assert not out[0, 2].any() and torch.equal(states[1], before[1])


def test_split_is_qwen3_nexts(call):
    layer = SimpleNamespace(num_k_heads=3, num_v_heads=6, head_k_dim=16, head_v_dim=12)
    qkvz, ba = randn(BF16, 5, 252).split([240, 12], 1)
    *qkv, z, b, a = qwen.Qwen3NextGatedDeltaNet.fix_query_key_value_ordering(
        layer, qkvz[None], ba[None]
    )
    actual = call(sglang.fused_qkvzba_split_reshape_cat_cpu, qkvz, ba, 3, 6, 16, 12)
    expected = torch.cat([t[0].flatten(1) for t in qkv], 1), z[0], b[0], a[0]
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("starts", "slots", "name"),
    [
        ((0, 9, 5), (0, 1), "query_start"),
        ((0, 2, 6), (0, 1), "query_start"),
        ((0, 2, 5), (0, 2), "slots"),
    ],
)
def test_bad_sequences_are_reported(call, starts, slots, name):
    x, weight, states = randn(BF16, 1, 5, 1064), randn(BF16, 1064, 4), randn(BF16, 2, 1064, 3)
    sequences = {"query_start": ints(*starts), "slots": ints(*slots), "has_state": ints(1, 1) > 0}
    with pytest.raises(km.Error, match=f"causal_conv1d: {name}: expected"):
        call(ops.causal_conv1d, x, weight, x[0, 0], states, activation="silu", **sequences)


def test_what_is_not_implemented_is_refused():
    x, weight, states = torch.ones(1, 8), torch.ones(8, 4), torch.ones(1, 8, 3)
    with pytest.raises(km.UnsupportedError, match="cache_seqlens"):
        sglang.causal_conv1d_update_cpu(x, states, weight, None, True, ints(1), None, -1, False)
    with pytest.raises(km.UnsupportedError, match="pad_slot_id"):
        sglang.causal_conv1d_update_cpu(x, states, weight, None, True, None, None, 0, False)
    with pytest.raises(km.UnsupportedError, match="head_first"):
        sglang.chunk_gated_delta_rule_cpu(*[x] * 6, True, ints(0, 1), True, False)
    with pytest.raises(km.ArgumentError, match="expected a batch of 1"):
        ops.causal_conv1d(torch.ones(2, 3, 8), weight, query_start=ints(0, 3))
