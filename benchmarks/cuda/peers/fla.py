"""The Triton kernels of flash-linear-attention."""

from functools import partial

import fla
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from benchmarks.cuda.problems import Contenders, DeltaRule, Problem
from benchmarks.cuda.timing import Run

VERSION = f"FLA {fla.__version__}"


def contenders(problem: Problem) -> Contenders:
    return {"FLA": partial(_delta_rule, problem)} if isinstance(problem, DeltaRule) else {}


def _delta_rule(p: DeltaRule, copy: int) -> Run:
    kernel = chunk_gated_delta_rule if p.length > 1 else fused_recurrent_gated_delta_rule
    q, k, v, g, beta = (t.unflatten(0, (p.seqs, p.length)) for t in p.inputs(copy))
    states = {"initial_state": p.first_states.clone(), "output_final_state": True}
    return lambda: kernel(q, k, v, g=g, beta=beta, **states)[0]
