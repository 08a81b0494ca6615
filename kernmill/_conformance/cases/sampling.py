"""Sampling. Its definitions compute in float64 and sort, so they are references enough."""

import math

import torch

from kernmill._conformance.cases.common import BF16, F16, F32, Args, Calls, case, randn

_SETTINGS: dict[str, list[float]] = {
    "temperature": [1, 0.6, 1.5, 0, 1, 0.8, 2],
    "top_k": [0, 50, 7, 3, 1, 10**6, 900],
    "top_p": [0.9, 0.8, 1, 0.5, 0.95, 0, 0.3],
    "min_p": [0, 0, 0.1, 0, 0.5, 0, 0.01],
}


def _logits(dtype: torch.dtype, rows: int, vocabulary: int) -> torch.Tensor:
    logits = randn(dtype, rows, vocabulary, scale=3)
    logits[1:2] = logits[1:2].round()  # Ties.
    logits[2:3, ::2], logits[4:5], logits[5:6, 3::5] = -math.inf, -math.inf, math.inf
    logits[6:7, 1::3] = math.nan
    return logits


def _settings(seqs: int, filtered: bool) -> Args:
    chosen = {name: torch.tensor(values * 2)[:seqs] for name, values in _SETTINGS.items()}
    seeds, offsets = torch.randint(-(2**63), 2**63 - 1, (seqs,)), torch.randint(9999, (seqs,))
    return {"seeds": seeds, "offsets": offsets.int(), **(chosen if filtered else {})}


def sample(dtype: torch.dtype, vocabulary: int, filtered: bool = False) -> Calls:
    for seqs in (1, 14, 0):
        yield {"logits": _logits(dtype, seqs, vocabulary), **_settings(seqs, filtered)}


def verify_drafts(dtype: torch.dtype, vocabulary: int, drawn: bool = False) -> Calls:
    for seqs, count in ((9, 3), (2, 0), (0, 2)):
        logits = _logits(dtype, seqs * (count + 1), vocabulary).view(seqs, count + 1, vocabulary)
        near = logits[:, :-1].float().nan_to_num(0, 9, -9) + randn(F32, seqs, count, vocabulary)
        drafts = near.argmax(-1)
        drafts[3:4, 1:] = -1
        given = {"drafts": drafts, "draft_probs": near.softmax(-1) if drawn else None}
        yield {"logits": logits, **given, **_settings(seqs, filtered=True)}


def log_probs(dtype: torch.dtype, vocabulary: int) -> Calls:
    for seqs, count in ((1, 1), (8, 40), (0, 2)):
        ids = torch.randint(-1, vocabulary, (seqs, count))
        yield {"logits": _logits(dtype, seqs, vocabulary), "ids": ids}


CASES = [
    case(sample, F32, 1000, filtered=True, portable=True),
    case(sample, BF16, 50257, filtered=True, strided=True),
    case(sample, F16, 4096),
    case(verify_drafts, BF16, 333),
    case(verify_drafts, F32, 77, drawn=True, strided=True),
    case(log_probs, BF16, 2001, strided=True, bound=1e-6),
]
