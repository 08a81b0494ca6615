"""FlashAttention 3, as vLLM builds and calls it. Its schedule is made ahead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.vllm_flash_attn import flash_attn_interface as flash

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Attention, Contenders, Problem
from benchmarks.cuda.timing import Run

if not flash.FA3_AVAILABLE:
    raise ImportError(flash.FA3_UNAVAILABLE_REASON)

VERSION = vllm_steps.VERSION


def contenders(problem: Problem) -> Contenders:
    if not isinstance(problem, Attention) or (problem.is_mla and problem.fp8):
        return {}
    if problem.fp8 and not problem.rounds_q:
        return {}
    if problem.value_size != problem.size and not problem.is_mla:
        return {"FA3, unpaged": partial(_unpaged, problem)}
    found: Contenders = {  # vLLM passes 32 for the batches that fit its CUDA graphs.
        "FA3": partial(_paged, problem, 0),
        "FA3, up to 32 splits": partial(_paged, problem, 32),
    }
    return found | ({"FA3, cascade": partial(_cascade, problem)} if problem.shared else {})


def _scheduled(
    p: Attention,
    caches: tuple[Tensor, Tensor],
    batch: list[tuple[int, int]],
    splits: int = 0,
    causal: bool = True,
    **options: Any,
) -> Callable[..., Any]:
    """A function of q."""
    (k, v), (queries, lengths) = caches, zip(*batch, strict=True)
    common = {
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(lengths),
        "cu_seqlens_q": p.ints([0, *queries]).cumsum(0, dtype=torch.int32),
        "causal": causal,
        "window_size": (p.window - 1, 0) if p.window else (-1, -1),
        "num_splits": splits,
    }
    schedule = flash.get_scheduler_metadata(
        batch_size=len(batch),
        num_heads_q=p.heads,
        num_heads_kv=p.kv_heads,
        headdim=k.shape[-1],
        headdim_v=v.shape[-1],
        cache_seqlens=p.ints(lengths),
        qkv_dtype=k.dtype,
        page_size=p.page,
        **common,
    )
    options |= {"seqused_k": p.ints(lengths), "scheduler_metadata": schedule, "fa_version": 3}
    return partial(flash.flash_attn_varlen_func, k=k, v=v, **common, **options)


def _paged(p: Attention, splits: int, copy: int) -> Run:
    (k, v), options = p.caches(copy), {"softmax_scale": p.scale, "s_aux": p.sinks}

    def attend(caches: tuple[Tensor, Tensor], **more: Tensor) -> Callable[..., Tensor]:
        return _scheduled(p, caches, p.batch, splits, True, block_table=p.table, **options, **more)

    if p.is_mla:
        latent, rotary = p.q.split([p.value_size, p.size - p.value_size], -1)
        return partial(attend((k[..., p.value_size :], v), q_v=latent), rotary)
    if not p.fp8:
        return partial(attend((k, v)), p.q)
    one = torch.ones(1, device=p.device)
    call = attend((k, v), **{f"{x}_descale": one.expand(len(p.batch), p.kv_heads) for x in "qkv"})
    return lambda: call(vllm_steps.quantize_queries(p.q, one))


def _unpaged(p: Attention, copy: int) -> Run:
    """MLA's prefill, which vLLM runs on keys and values that it has just expanded."""
    k, v = (torch.cat([p.unpaged(c, seq) for seq in range(len(p.batch))]) for c in p.caches(0))
    starts = p.ints([0, *p.lengths]).cumsum(0, dtype=torch.int32)
    sizes = max(p.queries), p.starts, max(p.lengths), starts
    return partial(flash.flash_attn_varlen_func, p.q, k, v, *sizes, causal=True, fa_version=3)


def _cascade(p: Attention, copy: int) -> Run:
    """All queries see the prefix as one sequence, and then each sees its own keys."""
    attend = partial(_scheduled, p, p.caches(copy), return_softmax_lse=True)
    prefix = attend([(len(p.q), p.shared)], causal=False, block_table=p.table[:1])
    own = [(queries, keys - p.shared) for queries, keys in p.batch]
    rest = attend(own, block_table=p.table[:, p.shared // p.page :])

    def run() -> Tensor:
        out = torch.empty_like(p.q)
        ops.merge_attn_states(out, *prefix(p.q), *rest(p.q))
        return out

    return run
