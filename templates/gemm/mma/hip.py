"""Launches the mma kernels on AMD's waves, whose instructions take 16 rows of x at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm import gpu, gpu_operands, mma
from kernmill.templates.gemm.config import GemvConfig, MmaConfig
from kernmill.templates.gemm.gpu import Bucket, MRange
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Operands
from kernmill.templates.gemm.mma import gemv
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.symbolic import ceil_div

_GEMM = MmaConfig(warps=8, panels=2, stages=2, stored_rows=16, padding=8)  # Three fit 64 KiB.


def _ranges(grouped: bool) -> tuple[MRange, MRange]:
    limit = policy.gemv_rows(grouped=grouped)
    return MRange(0, limit, 16), MRange(limit, None, _GEMM.block_m)


def _gemv(bucket: Bucket, operands: Operands, target: Target) -> Launch:
    """Two panels share their loads of x, if that leaves enough blocks. Fewer get more waves."""
    problem, across = bucket.problem, max(target.warp // 32, bucket.problem.halves)
    blocks = ceil_div(problem.n, 16 * across) * min(bucket.experts, 8)
    panels = 2 if problem.bits < 16 and blocks >= 4 * target.processors else 1
    depth = 1 if "wmma_whole_rows" in target.instructions else 2  # There x takes 32 registers.
    wanted = 8 if blocks < 4 * target.processors else 4
    waves = policy.gemv_k_splits(wanted, problem.k, depth * BLOCK_K)
    rule = gemv.Gemv(panels, waves * across, depth)
    others = itertools.product((1, 2), (2 * across, 4 * across, 8 * across), (1, 2))
    key = bucket.tuning_key("GEMV")
    shape = tuning.choose(key, rule, map(gemv.Gemv._make, others), tokens=bucket.tokens)
    sizes = bucket.range.block_m, shape.panels, shape.depth, across, shape.warps // across
    return gemv.launch(bucket, operands, GemvConfig(*sizes))


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    operands = gpu_operands.prepare(problem, target)
    yield from operands.preparation
    operands = operands._replace(variables={"uses_fragments": True})
    few, more = _ranges(bool(problem.groups))
    yield from (_gemv(bucket, operands, target) for bucket in gpu.buckets(problem, [few]))
    # Operands that hold whole rows take twice the registers.
    config = replace(_GEMM, panels=1 if "wmma_whole_rows" in target.instructions else 2)
    for bucket in gpu.buckets(problem, [more]):
        yield mma.gemm(bucket, operands, config, target)


BACKEND = Backend(
    _launches, partial(gpu.block_m, _ranges(True)), gpu_operands.unmet, has_gating=True
)
