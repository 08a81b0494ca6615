"""Tokens follow the distribution that transformers' own filters give, whatever the batch."""

import math
import random

import pytest
import torch
from transformers import generation

import kernmill as km
from kernmill import ops
from kernmill.compiler.specs import OPS

DRAWS, VOCABULARY = 40_000, 1000
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
WARPERS = {
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def call(request):
    """Calls an op, with CPU tensors in and out."""
    if request.param == "cpu":
        return lambda op, *args, **options: op(*args, **options)
    gpu = request.getfixturevalue("gpu")

    def run(op, *args, **options):
        result = op(*map(gpu, args), **{name: gpu(value) for name, value in options.items()})
        gpu.compiled()
        return result.cpu()

    return run


def settings(rows, **given):
    return {name: torch.full((rows,), value) for name, value in (NEUTRAL | given).items()}


def assert_follows(ids, probabilities):
    """By a chi-squared test, at five standard deviations. Rare tokens share a bin."""
    counts = torch.bincount(ids, minlength=len(probabilities)).double()
    expected = len(ids) * probabilities.double()
    assert not counts[expected == 0].any()
    bins = torch.arange(len(counts)).where(expected >= 10, 0)
    counts, expected = (torch.bincount(bins, each) for each in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    assert terms.sum() < len(terms) + 5 * math.sqrt(2 * len(terms))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 20},
        {"top_p": 0.6},
        {"temperature": 1.7, "min_p": 0.05},
        {"temperature": 1.3, "top_k": 200, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
@pytest.mark.parametrize("counted", ["seeds", "offsets"])
def test_tokens_follow_the_filtered_distribution(call, given, counted):
    scores = logits = 2 * torch.randn(1, VOCABULARY)
    for name, value in given.items():
        scores = WARPERS[name](value)(None, scores)
    counters = {"seeds": torch.zeros(DRAWS).long(), "offsets": torch.zeros(DRAWS).long()}
    counters[counted] = torch.arange(DRAWS)
    ids = call(ops.sample, logits.expand(DRAWS, -1), **counters, **settings(DRAWS, **given))
    assert_follows(ids, scores[0].softmax(0))


def wild_rows(count):
    """Logits of every magnitude, with ties and masks, and settings at and past their limits."""
    draw, logits = random.Random(0), torch.randn(count, VOCABULARY)
    for row in logits:
        row *= draw.choice([0, 1e-30, 1, 1, 8, 1e30])
        for _ in range(draw.randrange(3)):
            odd = draw.choice([math.nan, math.inf, -math.inf, -3e38, 0.0, -0.0])
            row[torch.rand(VOCABULARY) < draw.choice([0.002, 0.5, 0.998, 1])] = odd
    choices = {
        "temperature": [0, -1, math.nan, 1e-38, 0.7, 1, 1, 1e30, math.inf],
        "top_k": [-1, 0, 1, 2, 40, 999, 1000, 2**40],
        "top_p": [-1, 0, math.nan, 1e-9, 0.4567, 0.9123, 1, 7],
        "min_p": [-1, 0, 0, math.nan, 1e-3, 0.3, 1, 7],
    }
    options = {
        name: torch.tensor(draw.choices(values, k=count)) for name, values in choices.items()
    }
    return {
        "logits": logits,
        "seeds": torch.arange(count),
        "offsets": torch.arange(count),
    } | options


def test_any_row_gives_the_definitions_token_in_any_batch(call):
    args = wild_rows(3000)
    ids = call(ops.sample, **args)
    assert torch.equal(ids, OPS["sample"].definition(**args))
    some = torch.randperm(3000)[:7]
    assert torch.equal(call(ops.sample, **{n: v[some] for n, v in args.items()}), ids[some])


def test_drafts_without_probabilities_change_no_token(call):
    logits, seeds, offsets = 4 * torch.randn(5, 4, VOCABULARY), torch.arange(5), torch.arange(5) * 7
    alone = [call(ops.sample, logits[:, n], seeds, offsets + n, **settings(5)) for n in range(4)]
    expected = torch.stack(alone, 1)
    drafts = expected[:, :3].long()
    for seq in range(3):
        drafts[seq, seq], expected[seq, seq + 1 :] = (drafts[seq, seq] + 1) % VOCABULARY, -1
    found = call(ops.verify_drafts, logits, drafts, seeds, offsets, **settings(5))
    assert torch.equal(found, expected)


def test_rejection_keeps_the_targets_distribution(call):
    """Even though the drafts are drawn with the same seeds and offsets."""
    target = 2 * torch.randn(2, VOCABULARY)
    rough = target[0] + torch.randn(VOCABULARY)
    counters, neutral = (torch.arange(DRAWS), torch.zeros(DRAWS).long()), settings(DRAWS)
    drafts = call(ops.sample, rough.expand(DRAWS, -1), *counters, **neutral)[:, None]
    p, q = target.softmax(1), rough.softmax(0)
    given = {"draft_probs": q.expand(DRAWS, 1, -1), **neutral}
    ids = call(ops.verify_drafts, target.expand(DRAWS, -1, -1), drafts, *counters, **given)
    accepted = ids[:, 1] >= 0
    assert_follows(ids[:, 0], p[0])
    assert_follows(ids[accepted, 1], p[1])
    assert abs(accepted.float().mean() - torch.minimum(p[0], q).sum()) < 0.015


def test_log_probs_are_torchs(call):
    logits, ids = 5 * torch.randn(3, VOCABULARY), torch.randint(VOCABULARY, (3, 5))
    expected = logits.log_softmax(1).gather(1, ids)
    torch.testing.assert_close(call(ops.log_probs, logits, ids), expected)


def test_an_id_out_of_range_is_an_error():
    with pytest.raises(km.ArgumentError, match="ids: expected columns of logits"):
        ops.log_probs(torch.randn(1, VOCABULARY), torch.tensor([[VOCABULARY]]))
