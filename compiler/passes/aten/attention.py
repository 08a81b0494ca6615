"""`scaled_dot_product_attention`, as a call of attention's own kernels wherever they can serve."""

import math
from typing import Any

import torch
from torch import Tensor

from kernmill.compiler.frontend.indexing import broadcast
from kernmill.compiler.passes.aten.recorder import UNSERVED, current
from kernmill.compiler.passes.aten.table import aten, is_empty, rule, whole_rule
from kernmill.compiler.specs.attention import MAX_HEAD_SIZE, MAX_VALUE_SIZE
from kernmill.templates.operands import Real


@whole_rule(aten.scaled_dot_product_attention.default)
def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    has_heads = q.dim() > 3 or enable_gqa
    operands: Any = [
        x if has_heads or x is None or x.dim() < 2 else x.unsqueeze(-3)
        for x in (q, k, v, attn_mask)
    ]
    if reason := _obstacle(*operands[:3]):
        current().note_slow("attention's kernels", reason)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten.scaled_dot_product_attention(q, k, v, attn_mask, 0, is_causal, **options)
    out = _attend(*operands, scale=scale, causal=is_causal)
    return out if has_heads else out.squeeze(-3)


def _obstacle(q: Any, k: Any, v: Any) -> str | None:
    """For tensors of shape [..., heads, tokens, size]."""
    if not current().prints:
        return UNSERVED
    if min(x.dim() for x in (q, k, v)) < 3 or any(map(is_empty, (q, k, v))):
        return "need tensors that have heads, and are not empty"
    if not all(isinstance(x.shape[axis], int) for x in (q, k, v) for axis in (-3, -1)):
        return "need static counts and sizes of heads"
    if q.shape[-3] % k.shape[-3] or k.shape[-3] != v.shape[-3]:
        return "need as many heads of keys as of values, and a multiple of that of queries"
    if q.shape[-1] > MAX_HEAD_SIZE or v.shape[-1] > MAX_VALUE_SIZE:
        return f"need heads of at most {MAX_HEAD_SIZE} columns, and {MAX_VALUE_SIZE} for values"
    return None


def _attend(q: Any, k: Any, v: Any, mask: Any, *, scale: float | None, causal: bool) -> Tensor:
    """Each of the batch is a sequence, and its keys are the pages of a cache."""
    batch = broadcast([x.shape[:-3] for x in (q, k, v)])
    seqs, (heads, queries, size), keys = math.prod(batch), q.shape[-3:], k.shape[-2]
    is_alone, is_decode = (isinstance(count, int) and count == 1 for count in (seqs, queries))
    page = keys if isinstance(keys, int) and not is_alone else 1
    pages = keys // page

    def by_token(x: Tensor, *leading: Any) -> Tensor:
        x = x.expand(*batch, *x.shape[-3:]).transpose(-3, -2)
        return x.reshape(*leading, *x.shape[-2:])

    if mask is not None:
        mask = mask.reshape((*[1] * (3 - mask.dim()), *mask.shape))
        is_shared = all(isinstance(n, int) and n == 1 for n in mask.shape[:-3])
        mask = mask if is_shared else mask.expand(*batch, *mask.shape[-3:])
        mask = mask.reshape(1 if is_shared else seqs, *mask.shape[-3:])
    is_plain = mask is None or mask.dtype == torch.bool
    (out,) = current().launch(
        "_attention",
        {"out": current().blank((seqs * queries, heads, v.shape[-1]), q.dtype)},
        q=by_token(q, seqs * queries),
        k_cache=by_token(k, seqs * pages, page),
        v_cache=by_token(v, seqs * pages, page),
        seq_lens=torch.full([seqs], keys),
        query_start=None if is_decode else torch.arange(seqs + 1) * queries,
        block_table=None if is_alone else torch.arange(seqs * pages).view(seqs, pages),
        mask=mask,
        peaks=None if is_plain else _peaks(mask, queries, keys, causal),
        scale=Real.of(size**-0.5 if scale is None else scale),
        top_left=True,
        causal=causal,
    )
    return out.reshape(*batch, queries, *out.shape[1:]).transpose(-3, -2)


def _peaks(mask: Tensor, queries: Any, keys: Any, causal: bool) -> Tensor:
    """The largest bias that each query sees, or 0 if it sees no key."""
    if causal:
        mask = mask.where(torch.arange(keys) <= torch.arange(queries)[:, None], -math.inf)
    peaks = mask.amax(-1, keepdim=True).float()
    return peaks.masked_fill(peaks == -math.inf, 0)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _by_products(
    out: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention` drops the second result, which serves the backward pass."""
    mask, scale = options.get("attn_mask"), options.get("scale")
    attention = aten._scaled_dot_product_attention_math
    result, _ = attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=True)
    return result, torch.zeros_like(out[1])
