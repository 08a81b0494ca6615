"""From logits to tokens and their log-probabilities."""

import math
from typing import Annotated

import torch
from torch import Tensor

from kernmill.compiler.specs.spec import Inference, op
from kernmill.errors import ArgumentError

_LARGEST_VOCABULARY = 1 << 24  # Kernels count tokens in f32.


def _rules(call: Inference) -> None:
    if (size := call.sizes["vocabulary"]) > _LARGEST_VOCABULARY:
        raise ArgumentError(f"logits: expected at most {_LARGEST_VOCABULARY} columns, got {size}")


def _mix(x: Tensor, bits: int, shifts: tuple[int, ...], factors: tuple[int, ...]) -> Tensor:
    """A hash of unsigned integers, which lie in i64."""
    for shift, factor in zip(shifts, (*factors, 1), strict=True):
        x = (x ^ x >> shift & (1 << bits - shift) - 1) * factor
        x = x if bits == 64 else x & (1 << bits) - 1
    return x


def _mix64(x: Tensor) -> Tensor:
    return _mix(x, 64, (30, 27, 31), (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64))


def _mix32(x: Tensor) -> Tensor:
    return _mix(x & 0xFFFFFFFF, 32, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))


def _key(seeds: Tensor, offsets: Tensor) -> Tensor:
    return _mix64(_mix64(seeds.long()) + (offsets.long() + 1) * (0x9E3779B97F4A7C15 - 2**64))


def _uniforms(key: Tensor, count: int) -> Tensor:
    key, ids = key[:, None], torch.arange(count, device=key.device)
    return (_mix32(_mix32(ids + key) ^ key >> 32) >> 1 | 1).double() / 2**31


def _race(weights: Tensor, key: Tensor) -> Tensor:
    return (weights / -torch.log1p(-_uniforms(key, weights.shape[1]))).argmax(1)


def _below_top(logits: Tensor) -> Tensor:
    logits = logits.double().masked_fill(logits.isnan(), -math.inf)
    top = logits.amax(-1, keepdim=True)
    return (logits - top).masked_fill(logits == top, 0)


def _probabilities(
    logits: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
) -> Tensor:
    x = _below_top(logits)
    scale = torch.ones_like(x[:, :1]) if temperature is None else temperature[:, None]
    weights = (x / scale).exp().masked_fill(x == -math.inf, 0)
    ranked, order = (-x).sort()
    larger = torch.searchsorted(ranked, -x)  # For each token, the count of larger logits.
    if top_k is not None:
        weights = weights * ((larger < top_k[:, None]) | (top_k[:, None] <= 0))
    if top_p is not None:
        sums = torch.nn.functional.pad(weights.gather(1, order).cumsum(1), (1, 0))
        is_past = sums.gather(1, larger) >= top_p[:, None] * sums[:, -1:]
        weights = weights * ~(is_past & (top_p[:, None] < 1) & (x < 0))
    if min_p is not None:
        weights = weights * ~(((weights < min_p[:, None]) | (min_p[:, None] >= 1)) & (x < 0))
    greedy = torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), 1)
    return torch.where(scale > 0, weights / weights.sum(1, keepdim=True), greedy)


@op(results={"out": "i32[seqs]"}, dynamic=("seqs",), rules=_rules)
def sample(
    logits: Annotated[Tensor, "T[seqs, vocabulary]"],
    seeds: Annotated[Tensor, "index[seqs]"],
    offsets: Annotated[Tensor, "index[seqs]"],
    *,
    temperature: Annotated[Tensor | None, "float[seqs]"] = None,
    top_k: Annotated[Tensor | None, "index[seqs]"] = None,
    top_p: Annotated[Tensor | None, "float[seqs]"] = None,
    min_p: Annotated[Tensor | None, "float[seqs]"] = None,
) -> Tensor:
    """A token for each row, drawn after temperature, top-k, top-p and min-p, in that order.

    It depends only on the row's own logits, settings, seed and offset. Equal logits are kept or
    dropped together, NaN counts as -inf, and a temperature of 0 gives the first largest.
    """
    probabilities = _probabilities(logits, temperature, top_k, top_p, min_p)
    return _race(probabilities, _key(seeds, offsets)).int()


@op(results={"out": "i32[seqs, drafts+1]"}, dynamic=("seqs", "drafts"), rules=_rules)
def verify_drafts(
    logits: Annotated[Tensor, "T[seqs, drafts+1, vocabulary]"],
    drafts: Annotated[Tensor, "index[seqs, drafts]"],
    seeds: Annotated[Tensor, "index[seqs]"],
    offsets: Annotated[Tensor, "index[seqs]"],
    *,
    draft_probs: Annotated[Tensor | None, "float[seqs, drafts, vocabulary]"] = None,
    temperature: Annotated[Tensor | None, "float[seqs]"] = None,
    top_k: Annotated[Tensor | None, "index[seqs]"] = None,
    top_p: Annotated[Tensor | None, "float[seqs]"] = None,
    min_p: Annotated[Tensor | None, "float[seqs]"] = None,
) -> Tensor:
    """Each sequence's accepted drafts, one token more, and then -1, distributed as by `sample`.

    A draft is accepted if `sample` gives it, at the offset plus its position. If it was drawn from
    `draft_probs`, it is accepted by rejection sampling instead.
    """
    tokens = []
    for position, row in enumerate(logits.unbind(1)):
        p = _probabilities(row, temperature, top_k, top_p, min_p)
        ids = _race(p, key := _key(seeds, offsets.long() + position))
        if draft_probs is not None and position < drafts.shape[1]:
            q, draft, key = draft_probs[:, position].double(), drafts[:, position], _mix64(key)
            surplus = (p - q.nan_to_num(0, math.inf).clamp(min=0)).clamp(min=0)
            redrawn = torch.where(surplus.any(1), _race(surplus, key), ids)
            is_accepted = (p > 0) & (p > _uniforms(key, p.shape[1] + 1)[:, -1:] * q)
            is_accepted = is_accepted.gather(1, draft.clamp(min=0).long()[:, None])[:, 0]
            is_random = (draft >= 0) & (True if temperature is None else temperature > 0)
            ids = torch.where(is_random, draft.where(is_accepted, redrawn), ids)
        tokens.append(ids)
    out = torch.stack(tokens, 1)
    out[:, 1:].masked_fill_((out[:, :-1] != drafts).cumsum(1) > 0, -1)
    return out.int()


@op(results={"out": "f32[seqs, count]"}, dynamic=("seqs", "count"), rules=_rules)
def log_probs(
    logits: Annotated[Tensor, "T[seqs, vocabulary]"], ids: Annotated[Tensor, "index[seqs, count]"]
) -> Tensor:
    """The log-softmax of each row at some ids. NaN counts as -inf, and an id of -1 gives -inf."""
    found = _below_top(logits).log_softmax(1).gather(1, ids.clamp(min=0).long())
    return found.masked_fill(ids < 0, -math.inf).float()
