"""vLLM's attention."""

from typing import Any

import torch
from torch import Tensor

from kernmill import ops
from kernmill._jit.decorator import jit
from kernmill.compat import _kv_cache as views
from kernmill.compat._arguments import Out, check_isa, ending_as, with_axes
from kernmill.errors import ArgumentError


def paged_attention_v1(
    out: Out,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """Keys are split as the batch needs, as in v2."""
    options = views.split(key_cache, value_cache, query.shape[-1], kv_cache_dtype)
    if (due := key_cache.shape[1::2]) != (num_kv_heads, block_size):
        raise ArgumentError(
            f"num_kv_heads and block_size: expected the caches' {due[0]} and {due[1]},"
            f" got {num_kv_heads} and {block_size}"
        )
    options |= views.scales(kv_cache_dtype, k_scale, v_scale)
    if blocksparse_vert_stride > 1:
        options |= {
            "sparse_stride": blocksparse_vert_stride,
            "sparse_block": blocksparse_block_size,
            "sparse_local": blocksparse_local_blocks,
            "sparse_step": blocksparse_head_sliding_step,
            "rank": tp_rank,
        }
    batch = {"block_table": block_tables, "seq_lens": seq_lens}
    ops._split_attention(query, **batch, **options, scale=scale, alibi_slopes=alibi_slopes, out=out)


@ending_as(paged_attention_v1, after="out")
def paged_attention_v2(
    out: Out, exp_sums: Out, max_logits: Out, tmp_out: Out, *rest: Any, **named: Any
) -> None:
    """The same as v1. `exp_sums`, `max_logits` and `tmp_out` are scratch, and stay unwritten."""
    paged_attention_v1(out, *rest, **named)


def merge_attn_states(
    output: Out,
    output_lse: Out | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
) -> None:
    sides = prefix_output, prefix_lse, suffix_output, suffix_lse
    ops._merge_heads_first(
        *sides, return_lse=output_lse is not None, out=output, lse_out=output_lse
    )


def get_scheduler_metadata(
    num_req: int,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    seq_lens: Tensor,
    dtype: torch.dtype,
    query_start_loc: Tensor,
    casual: bool,
    window_size: int,
    isa_hint: str,
    enable_kv_split: bool,
) -> Tensor:
    """An empty tensor: the kernels share out their work by themselves."""
    check_isa(isa_hint)
    return seq_lens.new_empty(0, dtype=torch.int8)


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Out,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window_left: int,
    sliding_window_right: int,
    block_table: Tensor,
    softcap: float,
    scheduler_metadata: Tensor,
    s_aux: Tensor | None,
) -> None:
    left, right = sliding_window_left, 0 if causal else sliding_window_right
    if min(left, right) < -1:
        raise ArgumentError(f"expected sliding windows of -1 or more, got {left} and {right}")
    keys, values = views.head_major(key_cache, value_cache)
    ops._attention(
        *(query, keys, seq_lens, query_start_loc),
        v_cache=values,
        block_table=block_table,
        scale=scale,
        causal=right >= 0,
        lookahead=min(right, 2**31 - 1) if right > 0 else None,
        window=min(left + 1, 2**31 - 1) or None,
        softcap=abs(softcap) or None,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        out=output,
    )


def mla_decode_kvcache(
    out: Out,
    query: Tensor,
    kv_cache: Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
) -> None:
    keys = with_axes("kv_cache", kv_cache, "blocks", "block_size", "size").unsqueeze(2)
    options: dict[str, Any] = {"value_size": out.shape[-1], "scale": scale, "out": out}
    ops.paged_attention(query, keys, None, block_tables, seq_lens, **options)


@jit(dynamic={"first": {0: "tokens"}, "second": {0: "tokens"}})
def _joined(first: Tensor, second: Tensor) -> Tensor:
    size = first.shape[2]
    both = first.new_empty(*first.shape[:2], size + second.shape[2])
    both[..., :size], both[..., size:] = first, second
    return both


def cutlass_mla_decode(
    out: Out,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    scale: float,
) -> None:
    """`mla_decode_kvcache` with the query in two parts."""
    with_axes("q_nope", q_nope, "seqs", "heads", "size")
    if (q_pe.shape[:-1], q_pe.dtype) != (q_nope.shape[:-1], q_nope.dtype):
        raise ArgumentError(f"q_pe: expected the dtype and heads of q_nope, got {q_pe.shape}")
    mla_decode_kvcache(out, _joined(q_nope, q_pe), kv_c_and_k_pe_cache, scale, page_table, seq_lens)
