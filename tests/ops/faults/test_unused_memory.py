"""What a call has no use for may hold NaN, which must not be multiplied by zero."""

import itertools
import math

import torch
from harness import for_cases, on

from kernmill._conformance import measure, prepare
from kernmill._conformance.cases import BF16, fused_experts


def filled(tensor, unused, value):
    return tensor.float().masked_fill(unused, value).to(tensor.dtype)


def assert_ignored(backend, op, args, unused):
    """`unused` has a mask for some of the arguments. Gives the results."""
    results = []
    for value in (0, math.nan, math.inf):
        own = {n: v.clone() if torch.is_tensor(v) else v for n, v in args.items()}
        own |= {name: filled(args[name], mask, value) for name, mask in unused.items()}
        results.append(backend(op, own))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    return results[0]


@on("host", "emulated")
@for_cases(
    "paged_attention-bfloat16-4-1-128-16-mixed", "_split_attention", "_attention-bfloat16-pooled"
)
def test_slots_that_were_never_written(case, backend):
    for args in itertools.islice(case.calls(), 3):
        caches = [name for name in ("k_cache", "v_cache") if args[name] is not None]
        unused = {name: args[name].isnan() for name in caches}
        assert all(mask.any() for mask in unused.values())
        assert_ignored(backend, case.op, args, unused)


@on("host", "emulated")
@for_cases("paged_attention-bfloat16-3-1-192-8-long", "paged_attention-bfloat16-6-2-192-16-decode")
def test_keys_that_the_window_has_left_behind(case, backend):
    """An engine gives their pages to other sequences."""
    for args in itertools.islice(case.calls(), 3):
        lengths, table = args["seq_lens"], args["block_table"]
        queries = args["query_start"].diff() if "query_start" in args else 1
        firsts = (lengths - queries - args["window"] + 1).clamp(min=args.get("first_key", 0))
        blocks, size = args["k_cache"].shape[:2]
        unseen = torch.zeros(blocks, size, 1, 1, dtype=torch.bool)
        for pages, first in zip(table, firsts.tolist(), strict=True):
            unseen[pages[torch.arange(first) // size], torch.arange(first) % size] = True
        assert_ignored(backend, case.op, args, dict.fromkeys(("k_cache", "v_cache"), unseen))


@on("host", "emulated")
@for_cases("causal_conv1d", "selective_scan", "gated_delta_rule-bfloat16")
def test_the_states_of_new_sequences_and_the_tokens_of_padding(case, backend):
    args = next(case.calls())
    states, slots = args["states"], args["slots"]
    is_stale = torch.ones(len(states), dtype=torch.bool)
    is_stale[slots[args["has_state"] & (slots >= 0)]] = False
    is_padding = (slots < 0).repeat_interleave(args["query_start"].diff())
    name, axes = {"causal_conv1d": ("x", 1), "selective_scan": ("u", 0)}.get(case.op, ("v", 2))
    unused = {
        "states": is_stale.view(-1, *[1] * (states.dim() - 1)),
        name: is_padding.view(-1, *[1] * axes),
    }
    assert_ignored(backend, case.op, args, unused)


@on("host", "emulated")
def test_choices_of_minus_one_and_experts_that_nobody_chose(backend):
    for args in fused_experts(BF16, 136, 64, tokens=(2, 75)):
        ids = args["topk_ids"]
        ids[:2] = torch.tensor([[0, -1], [-1, -1]])
        ids[ids == 4] = -1  # The last expert, which an index of -1 would wrap around to.
        is_idle = (torch.arange(5) == 4).view(5, 1, 1)
        is_padding = (ids < 0).all(1, keepdim=True)
        unused = {"x": is_padding, "topk_weights": ids < 0, "w13": is_idle, "w2": is_idle}
        out = assert_ignored(backend, "fused_experts", args, unused)
        assert torch.equal(out.any(1), ~is_padding[:, 0])


@on("host", "emulated")
@for_cases("causal_conv1d-bfloat16", "selective_scan-float32", "gated_delta_rule-float32")
def test_tokens_of_no_sequence_get_zeros(case, backend):
    args = next(case.calls())
    args["query_start"][[0, -1]] += torch.tensor([3, -70], dtype=torch.int32)
    expected = prepare.answers(case, args)["out"]
    out = torch.full(expected.shape, math.nan, dtype=case.args[0])
    measure.compare("out", backend(case.op, args | {"out": out}), expected, case.bound)
