"""Launches the mma kernels on AMD's waves, whose instructions take 16 rows of x at a time."""

import itertools
from collections.abc import Iterator
from functools import partial

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.gemm import gpu, gpu_operands, mma
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Activations
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.symbolic import ceil_div

_RANGES = MRange(0, 32, 16), MRange(32, None, 64)
_RANGES_AN_EXPERT = MRange(0, 16, 16), MRange(16, None, 64)
_GEMM = mma.Gemm(team=256, stages=2, stored_rows=16, padding=8)  # Three blocks fit 64 KiB.


def _gemv(bucket: Bucket, x: Activations, target: Target) -> Launch:
    """Two panels share their loads of x, if that leaves enough blocks. Fewer get more waves."""
    problem, twins = bucket.problem, target.warp // 32
    blocks = ceil_div(problem.n, 16 * twins) * min(bucket.experts, 8)
    panels = 2 if problem.bits < 16 and blocks >= 4 * target.processors else 1
    depth = (
        1 if "wmma_whole_rows" in target.instructions else 2
    )  # A K block of x takes 32 registers.
    waves = min(8 if blocks < 4 * target.processors else 4, ceil_div(problem.k, depth * BLOCK_K))
    rule = mma.Gemv(panels, waves * twins, depth)
    others = itertools.product((1, 2), (2 * twins, 4 * twins, 8 * twins), (1, 2))
    key = bucket.tuning_key("GEMV")
    shape = tuning.choose(key, rule, map(mma.Gemv._make, others), tokens=bucket.tokens)
    return mma.gemv_launch(bucket, x, shape, {"looks_ahead": False, "is_narrow": False}, twins)


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    x = gpu_operands.activations(problem, target)
    yield from x.preparation
    x = x._replace(constants=x.constants | {"uses_fragments": True})
    few, more = _RANGES_AN_EXPERT if problem.groups else _RANGES
    yield from (_gemv(bucket, x, target) for bucket in gpu.buckets(problem, [few]))
    # Operands that hold whole rows take twice the registers.
    shape = _GEMM._replace(panels=1 if "wmma_whole_rows" in target.instructions else 2)
    for bucket in gpu.buckets(problem, [more]):
        yield from mma.gemm(bucket, x, shape, target)


BACKEND = Backend(_launches, partial(gpu.block_m, _RANGES_AN_EXPERT), gpu_operands.unmet)
