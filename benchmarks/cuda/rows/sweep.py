"""Pairs of row counts that differ by one, at the places where a choice of tile might change."""

from benchmarks.cuda.problems import Linear, Moe, Problem
from benchmarks.cuda.rows.fixed import QWEN3

_EDGES = 1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048
_COUNTS = [count for edge in _EDGES for count in (edge, edge + 1)]
_MATRICES = ("bf16", 6144, 4096), ("int4", 10240, 8192), ("fp8", 4096, 7168)


def problems() -> list[Problem]:
    linear = [Linear(*matrix, m) for matrix in _MATRICES for m in _COUNTS]
    moe = [Moe(format, QWEN3, tokens, seed=0) for format in ("bf16", "int4") for tokens in _COUNTS]
    return [*linear, *moe]
