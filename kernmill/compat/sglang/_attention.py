"""SGLang's attention. A pool is a paged cache whose blocks hold one token."""

from typing import Any

from torch import Tensor

from kernmill import ops
from kernmill.compat._arguments import Out, with_axes


def _paged(name: str, pool: Tensor) -> Tensor:
    return with_axes(name, pool, "slots", "kv_heads", "size").unsqueeze(1)


def _is_start_of(values: Tensor, keys: Tensor) -> bool:
    """As in MLA, where a value is the first columns of its key."""
    starts = [(id(t.untyped_storage()), t.storage_offset(), t.shape[:-1]) for t in (values, keys)]
    if starts[0] != starts[1]:
        return False
    axes = zip(values.shape, values.stride(), keys.stride(), strict=True)
    return all(size == 1 or own == other for size, own, other in axes)


def decode_attention_cpu(
    query: Tensor,
    k_cache: Out,
    v_cache: Out,
    output: Out,
    key: Tensor,
    value: Tensor,
    loc: Tensor,
    attn_logits: Out,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    sm_scale: float,
    logit_cap: float,
) -> None:
    """`attn_logits` stays unwritten. If V is a view of K, `value` is not read. The key and value
    are stored even if the attention is then refused. A sequence without keys gives zeros.
    """
    keys, values = _paged("k_cache", k_cache), _paged("v_cache", v_cache)
    found: dict[str, Any] = {"v_cache": values}
    if _is_start_of(values, keys):
        found = {"value_size": values.shape[3]}
        (k, v), (k_half, v_half) = key.chunk(2, -1), keys.chunk(2, -1)
        ops.write_kv(k, v, k_half, v_half, loc)
    else:
        ops.write_kv(key, value, keys, values, loc)
    found |= {"block_table": req_to_token, "table_rows": req_pool_indices}
    cap = logit_cap if logit_cap > 0 else None
    ops._attention(query, keys, seq_lens, **found, scale=sm_scale, softcap=cap, out=output)


def extend_attention_cpu(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Out,
    k_buffer: Tensor,
    v_buffer: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    extend_start_loc: Tensor,
    max_len_extend: int,
    sm_scale: float,
    logit_cap: float,
) -> None:
    """`logit_cap` applies. Sequences' rows must be in their order, and other rows become zero. A
    pool with other heads than the new keys is not read, and a prefix is then an error.
    """
    if (k_buffer.shape[1:], v_buffer.shape[1:]) != (k_extend.shape[1:], v_extend.shape[1:]):
        # DeepSeek's first prefill is unabsorbed, beside a latent pool. A prefix then has no room.
        k_buffer, v_buffer, req_to_token = k_extend, v_extend, req_to_token[:, :0]
    keys, values = _paged("k_buffer", k_buffer), _paged("v_buffer", v_buffer)
    found: dict[str, Any] = {"v_cache": values, "v_new": v_extend}
    if _is_start_of(values, keys) and _is_start_of(v_extend, k_extend):
        found = {"value_size": values.shape[3]}
    ops._attention(
        *(q_extend, keys, seq_lens, extend_start_loc),
        **found,
        k_new=k_extend,
        block_table=req_to_token,
        table_rows=req_pool_indices,
        query_counts=extend_seq_lens,
        scale=sm_scale,
        softcap=logit_cap if logit_cap > 0 else None,
        out=o_extend,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool,
) -> Tensor:
    """A sequence without keys gives zeros."""
    return ops._attention(
        *(q, _paged("k", k), cu_seqlens_k[1:], cu_seqlens_q),
        v_cache=_paged("v", v),
        first_key=cu_seqlens_k[:-1],
        causal=causal,
        top_left=True,
    )
