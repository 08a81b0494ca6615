"""Attention's hooks beside compiled FlexAttention or the built-in option, for both devices.

kernmill reads shuffled pages, and finds the hidden tiles at each call. FlexAttention gets
contiguous keys, and a block mask that is made ahead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.kv_layouts import HEADS, KV_HEADS, PAGE, SCALE, SIZE, Run, Work, randn, shuffled
from examples import attention_hooks as examples
from kernmill import ops

FLEX, BUILT_IN = "FlexAttention", "kernmill, built in"
EXAMPLES = "prefix-LM", "documents", "chunked", "relative bias", "tree"
OPTIONS = "causal", "softcap", "ALiBi"
_DRAFTS, _DRAFTED_SEQS = 32, 8

Options = dict[str, Any]


def _example(name: str, length: int, device: str) -> Options:
    if name == "prefix-LM":
        return examples.prefix_lm(torch.tensor([length // 4], device=device))
    if name == "documents":
        starts = torch.rand(1, length, generator=torch.Generator().manual_seed(0)) < 8 / length
        return examples.packed_documents(starts.cumsum(1).int().to(device))
    if name == "chunked":
        return examples.chunked(length // 4)
    if name == "relative bias":
        return examples.relative_bias(randn(device, HEADS, 128))
    drafts = torch.arange(1, _DRAFTS + 1)  # In a binary tree.
    ancestors = torch.stack([drafts[:, None] >> up == drafts for up in range(6)]).any(0)
    accepted = torch.full((_DRAFTED_SEQS,), length - _DRAFTS, dtype=torch.int32)
    return examples.speculation_tree(ancestors.to(device), accepted.to(device))


def _option(name: str, device: str) -> tuple[Options, Options]:
    """As a hook, and built in."""
    if name == "causal":
        return {"mask_mod": lambda seq, head, q, kv: kv <= q, "causal": False}, {}
    if name == "softcap":
        return {"score_mod": lambda score, *_: 30 * torch.tanh(score / 30)}, {"softcap": 30.0}
    slopes = torch.exp2(-torch.arange(1, HEADS + 1) * 8 / HEADS).to(device)
    hook = {"score_mod": lambda score, seq, head, q, kv: score + slopes[head] * (kv - q)}
    return hook, {"alibi_slopes": slopes}


def _for_flex(options: Options, cached: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Its queries count from 0, it has no `causal`, and it calls hooks on hidden scores too."""
    score_mod, mask_mod = options.get("score_mod"), options.get("mask_mod")

    def score(x: Tensor, seq: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score_mod(x, seq, head, (q + cached).maximum(kv), kv) if score_mod else x

    def mask(seq: Tensor, head: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        shown = mask_mod(seq, head, q + cached, kv) if mask_mod else kv <= q + cached
        return shown & (kv <= q + cached) if mask_mod and options.get("causal", True) else shown

    return score, mask


def hooked(name: str, length: int, device: str) -> Work:
    """A prefill, or for the tree a batch of drafts."""
    seqs, queries = (_DRAFTED_SEQS, _DRAFTS) if name == "tree" else (1, length)
    q = randn(device, seqs * queries, HEADS, SIZE)
    kv = randn(device, 2, seqs, length, KV_HEADS, SIZE)
    starts = torch.arange(seqs + 1, dtype=torch.int32, device=device) * queries
    is_option = name in OPTIONS
    hook, built_in = _option(name, device) if is_option else (_example(name, length, device), {})
    score, mask = _for_flex(hook, length - queries)
    by_head = q.unflatten(0, (seqs, -1)).transpose(1, 2)

    def reference() -> Tensor:
        sizes = seqs, HEADS, queries, length
        indices = torch.meshgrid(*(torch.arange(n, device=device) for n in sizes), indexing="ij")
        k, v = kv.transpose(2, 3).float()
        heads = []
        for head in range(HEADS):
            at, shared = [index[:, head] for index in indices], head * KV_HEADS // HEADS
            scores = score(by_head[:, head].float() @ k[:, shared].mT * SCALE, *at)
            heads.append(scores.where(mask(*at), -torch.inf).softmax(-1) @ v[:, shared])
        return torch.stack(heads, 2).flatten(0, 1)

    def ours(options: Options) -> Run:
        caches, table = shuffled(kv, PAGE)
        batch = *caches, table, starts.new_full((seqs,), length), starts
        return partial(ops.paged_attention, q, *batch, **options)

    attend, blocks = torch.compile(flex_attention, dynamic=False), []

    def flex() -> Run:
        blocks[:] = blocks or [create_block_mask(mask, seqs, None, queries, length, device)]
        k, v = kv.transpose(2, 3).contiguous()
        return lambda: attend(by_head, k, v, score, blocks[0], enable_gqa=True).transpose(1, 2)

    peer = {BUILT_IN: partial(ours, built_in)} if is_option else {FLEX: flex}
    flops = 2 * seqs * queries * (2 * length - queries) * HEADS * SIZE  # Those of a causal mask.
    return Work(
        reference, {"kernmill": partial(ours, hook), **peer}, kv.nbytes + 2 * q.nbytes, flops
    )
