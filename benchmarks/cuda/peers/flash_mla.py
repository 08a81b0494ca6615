"""FlashMLA's dense decode, as vLLM builds it. Its schedule is made ahead."""

from functools import partial

import torch
import vllm._flashmla_C
import vllm._flashmla_extension_C  # noqa: F401

from benchmarks.cuda.peers import vllm_steps
from benchmarks.cuda.problems import Attention, Contenders, Problem
from benchmarks.cuda.timing import Run

VERSION = vllm_steps.VERSION


def contenders(problem: Problem) -> Contenders:
    match problem:
        case Attention(is_mla=True) if (
            len(set(problem.queries)) == 1 and problem.fp8 == problem.rounds_q
        ):
            return {"FlashMLA": partial(_fp8 if problem.fp8 else _bf16, problem)}
    return {}


def _arguments(p: Attention, copy: int) -> tuple[object, ...]:
    return p.caches(copy)[0], p.value_size, p.seq_lens, p.table, p.scale, not p.is_decode


def _bf16(p: Attention, copy: int) -> Run:
    q = p.q.unflatten(0, (len(p.batch), -1))
    decode = partial(torch.ops._flashmla_C.dense_decode_fwd, q, *_arguments(p, copy))
    _, _, *schedule = decode(None, None, None)
    return lambda: decode(*schedule, None)[0]


def _fp8(p: Attention, copy: int) -> Run:
    library, one = torch.ops._flashmla_extension_C, torch.ones(1, device=p.device)
    schedule = library.get_mla_decoding_metadata_dense_fp8(p.seq_lens, p.queries[0] * p.heads, 1)
    arguments = *_arguments(p, copy), *schedule, one, one

    def run() -> torch.Tensor:
        q = vllm_steps.quantize_queries(p.q, one).unflatten(0, (len(p.batch), -1))
        return library.fwd_kvcache_mla_fp8(q, *arguments)[0]

    return run
