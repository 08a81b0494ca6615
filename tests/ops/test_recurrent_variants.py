"""The delta rule's kin against transformers, and states that roll back."""

import backends
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import kernmill as km
from kernmill import _emulator as emulator
from kernmill import ops
from kernmill._conformance import measure, prepare
from kernmill._conformance.cases import BF16, CASES, TOLERANCE, case, randn
from kernmill._conformance.cases.recurrent import gated_delta_rule

WITH_DRAFTS = [each for each in CASES if "drafts" in each.options]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def test_a_decay_for_each_channel_is_kimis_delta_attention():
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    (q, k, v, f), beta = torch.randn(4, 2, 70, 3, 32), torch.rand(2, 70, 3)
    g, states = -functional.softplus(3 * f), torch.randn(2, 3, 32, 32)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = chunk_kimi_delta_attention(q, k, v, g, beta, initial_state=states.clone(), **options)
    out = ops.gated_delta_rule(q, k, v, g, beta, states, normalize=True)
    assert_close((out, states), expected, **CLOSE)


def test_without_erasing_it_is_mamba2():
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

    x, (B, C), dt = torch.randn(2, 70, 4, 24), torch.randn(2, 2, 70, 2, 16), torch.randn(2, 70, 4)
    A, (D, bias), states = -torch.rand(4), torch.randn(2, 4), torch.randn(2, 4, 24, 16)
    expected = mamba2_chunk_scan(
        *(x, dt, A, B, C, 32, D, bias, states.clone()),
        dt_softplus=True,
        dt_limit=(0.1, 2.0),
        return_final_states=True,
    )
    step = functional.softplus(dt + bias).clamp(0.1, 2.0)
    options = {"scale": 1.0, "erase": False, "D": D, "transposed_states": True}
    out = ops.gated_delta_rule(C, B, x, step * A, step, states, **options)
    assert_close((out, states), expected, **CLOSE)


@pytest.mark.parametrize("case", WITH_DRAFTS, ids=str)
def test_a_rejected_draft_leaves_no_trace(case):
    """Three tokens, of which two stand, and then a fourth: as if the third had never been."""
    args, op = next(case.calls()), getattr(ops, case.op)
    axis = -1 if case.op == "selective_scan" else 1
    by_token = {n: v for n, v in args.items() if torch.is_tensor(v) and v.dim() > 2}
    del by_token["states"]

    def run(tokens, states, accepted):
        inputs = {n: v.index_select(axis, torch.tensor(tokens)) for n, v in by_token.items()}
        sequence = {
            "query_start": torch.tensor([0, len(tokens)], dtype=torch.int32),
            "slots": args["slots"][:1],
            "has_state": torch.tensor([True]),
            "accepted": torch.tensor([accepted]),
        }
        return op(**args | inputs | sequence | {"states": states}).select(axis, -1)

    states = args["states"].clone()
    expected = run([0, 1, 3], states.clone(), 1)
    run([0, 1, 2], states, 1)
    assert_close(run([3], states.clone(), 2), expected)
    assert measure.error(run([3], states, 3), expected) > 0.05


@pytest.mark.parametrize("count", [0, -1, 6])
def test_an_accepted_count_that_has_no_slot_is_reported(count):
    args = next(WITH_DRAFTS[0].calls())
    args["accepted"][0] = count
    with pytest.raises(km.ArgumentError, match="accepted: expected a count from 1"):
        ops.causal_conv1d(**args)


def test_arguments_that_do_not_fit_are_refused():
    args = next(gated_delta_rule(BF16, 1, 2, 16, 8, packed=True))
    for change, message in (
        ({"transposed_states": True}, r"states: expected last axes \[8, 16\]"),
        ({"accepted": args["slots"]}, "accepted: expected None without a row of slots"),
        ({"g": args["v"]}, "g: expected size 16 on axis 3"),
        ({"g": args["g"][0]}, "g: expected 4 axes"),
    ):
        with pytest.raises(km.ArgumentError, match=message):
            ops.gated_delta_rule(**args | change)


@pytest.mark.targets
def test_wide_blocks_give_the_bits_of_narrow_ones():
    """A GPU with few SMs takes the wide ones."""
    wide = case(gated_delta_rule, BF16, 1, 1, 32, 136, packed=True)
    args, found = next(wide.calls()), []
    for sms in (1, 132):
        own = args | {"states": args["states"].clone()}
        artifact, values = backends.without_wgmma(wide.op, own)
        found.append((emulator.run(artifact, wide.op, values, sms=sms), own["states"]))
    assert_close(*found, atol=0, rtol=0)
    measure.compare("out", found[0][0], prepare.answers(wide, args)["out"], wide.bound)


@pytest.mark.targets
@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("by_channel", [False, True])
def test_a_long_sequence_in_segments_remembers_its_start(backend, by_channel):
    """It hardly decays, and learns slowly, so that each segment's state matters to the last."""
    args, tokens = next(gated_delta_rule(BF16, 1, 1, 24, 20, packed=True, normalize=True)), 3100
    args |= {name: randn(BF16, 1, tokens, *args[name].shape[2:]) for name in "qkv"}
    args["g"] = -torch.rand(1, tokens, 1, *[24] * by_channel) / 4000
    args["beta"] = torch.rand(1, tokens, 1).to(BF16) / 100
    args["query_start"] = torch.tensor([0, 3000, tokens], dtype=torch.int32)
    args |= {name: args[name][1:3] for name in ("slots", "has_state")}
    expected = prepare.answers(case(gated_delta_rule, BF16), args)
    found = {"out": backend("gated_delta_rule", args), "states": args["states"]}
    for name, result in found.items():
        measure.compare(name, result, expected[name], TOLERANCE[BF16])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "batches"),
    [(2, ([1700, 1700], [3333, 0])), (16, ([90] * 6, [1, 300, 0, 17, 64, 100]))],
    ids=["segments", "wide blocks"],
)
def test_a_graph_follows_new_lengths_and_slots(heads, batches, gpu):
    drawn = case(gated_delta_rule, BF16, 1, heads, 128, 128, packed=True, normalize=True)
    args, seqs = next(drawn.calls()), len(batches[0])
    picks = torch.randint(40, (sum(batches[0]),))
    args |= {name: args[name][:, picks] for name in ("q", "k", "v", "g", "beta")}
    args |= {name: args[name][:seqs] for name in ("slots", "has_state")}
    args["query_start"] = torch.zeros(seqs + 1, dtype=torch.int32)
    placed = {name: gpu(value) for name, value in args.items()}
    ops.gated_delta_rule(**placed)
    gpu.compiled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.gated_delta_rule(**placed)
    for lengths in batches:
        args["query_start"][1:], args["slots"] = (
            torch.tensor(lengths).cumsum(0),
            args["slots"].roll(1),
        )
        found = []
        for _ in range(2):
            for name in ("query_start", "slots", "states"):
                placed[name].copy_(args[name])
            graph.replay()
            found.append({"out": out.cpu(), "states": placed["states"].cpu()})
        assert_close(*found, atol=0, rtol=0)
        for name, expected in prepare.answers(drawn, args).items():
            measure.compare(name, found[0][name], expected, drawn.bound)
