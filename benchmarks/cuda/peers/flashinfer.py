"""FlashInfer's attention kernels, planned ahead, its delta rule and its samplers."""

from functools import cache, partial

import flashinfer
import torch
from flashinfer.gdn_prefill import chunk_gated_delta_rule
from torch import Tensor

from benchmarks.cuda.problems import Attention, Contenders, DeltaRule, Problem
from benchmarks.cuda.timing import Run

VERSION = f"FlashInfer {flashinfer.__version__}"


def contenders(problem: Problem) -> Contenders:
    match problem:
        case DeltaRule() if problem.length > 1:
            return {"FlashInfer": partial(_delta_rule, problem)}
        case Attention(is_mla=True, fp8=False):
            return {"FlashInfer MLA": partial(_mla, problem)}
        case Attention() if problem.value_size == problem.size:
            return _attention_kernels(problem)
    return {}


def sample(logits: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None) -> Tensor:
    sampling, stream = flashinfer.sampling, {"seed": 0, "offset": 0}
    if top_k is not None:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **stream)
    if top_p is not None:
        return sampling.top_p_sampling_from_probs(logits.softmax(-1), top_p, **stream)
    return sampling.sampling_from_logits(logits, **stream)


def _attention_kernels(p: Attention) -> Contenders:
    found: Contenders = {}
    if not p.has_sinks:
        found["FlashInfer fa2"] = partial(_prefill_wrapper, p, "fa2")
    if p.size == 128 and not (p.has_sinks or p.fp8 or p.window):
        found["FlashInfer fa3"] = partial(_prefill_wrapper, p, "fa3")
        found["FlashInfer persistent"] = partial(_persistent, p)
    if p.is_decode and not p.shared and p.fp8 == p.rounds_q:
        found["FlashInfer XQA"] = partial(_xqa, p)
    return found


@cache
def _workspace(user: str, mebibytes: int, device: str) -> Tensor:
    return torch.zeros(mebibytes << 20, dtype=torch.uint8, device=device)


def _page_lists(p: Attention) -> tuple[Tensor, Tensor]:
    starts = p.ints([0, *map(len, p.pages)]).cumsum(0, dtype=torch.int32)
    return starts, torch.cat(p.pages).to(p.device)


def _types(p: Attention) -> dict[str, torch.dtype]:
    return {"q_data_type": p.q.dtype, "kv_data_type": p.caches(0)[0].dtype}


def _prefill_wrapper(p: Attention, backend: str, copy: int) -> Run:
    """It serves decode too, on tensor cores."""

    def planned() -> flashinfer.BatchPrefillWithPagedKVCacheWrapper:
        workspace = _workspace("wrappers", 512, p.device)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        batch = p.starts, *_page_lists(p), (p.seq_lens - 1) % p.page + 1
        mask = {"causal": not p.is_decode, "window_left": (p.window or 0) - 1}
        wrapper.plan(*batch, p.heads, p.kv_heads, p.size, p.page, **mask, **_types(p))
        return wrapper

    return partial(p.kept(backend, planned).run, p.q, p.caches(copy), enable_pdl=True)


def _persistent(p: Attention, copy: int) -> Run:
    def planned() -> flashinfer.BatchAttention:
        wrapper, sizes = flashinfer.BatchAttention(), (p.heads, p.kv_heads, p.size, p.size, p.page)
        wrapper.plan(p.starts, *_page_lists(p), p.seq_lens, *sizes, causal=True, **_types(p))
        return wrapper

    wrapper, caches = p.kept("persistent", planned), p.caches(copy)
    return lambda: wrapper.run(p.q, caches)[0]


def _xqa(p: Attention, copy: int) -> Run:
    return partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        *(p.q, p.caches(copy), _workspace("XQA", 128, p.device), p.table, p.seq_lens),
        *(max(p.lengths), p.scale),
        window_left=(p.window or 0) - 1,
        sinks=None if p.sinks is None else p.sinks.float(),
    )


def _mla(p: Attention, copy: int) -> Run:
    parts = [p.value_size, p.size - p.value_size]

    def planned() -> flashinfer.mla.BatchMLAPagedAttentionWrapper:
        workspace = _workspace("wrappers", 512, p.device)
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        batch, sizes = (p.starts, *_page_lists(p), p.seq_lens), (p.heads, *parts, p.page)
        wrapper.plan(*batch, *sizes, not p.is_decode, p.scale, **_types(p))
        return wrapper

    keys = p.caches(copy)[0][:, :, 0]
    return partial(p.kept("MLA", planned).run, *p.q.split(parts, -1), *keys.split(parts, -1))


def _delta_rule(p: DeltaRule, copy: int) -> Run:
    q, k, v, g, beta = p.inputs(copy)
    states = {"initial_state": p.first_states.mT.contiguous(), "output_final_state": True}
    call = partial(chunk_gated_delta_rule, q, k, v, g.exp(), beta, cu_seqlens=p.starts.long())
    return lambda: call(**states)[0]
