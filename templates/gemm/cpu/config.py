"""The config of the CPU's kernel, and the rules that choose it."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernmill.runtime.weights.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm.cpu.decoder import BLOCK_K, Decoder
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import ceil_div, round_up

EXPERT_BLOCK_M = 96
MATRIX_BLOCK = 32  # A multiple of the M, and of the N, that a matrix unit takes at once.
_L1_KIB, _SMALL_N = 24, 128


@dataclass(frozen=True)
class CpuConfig:
    """`config` of gemm.cc.j2 and prepare.cc.j2."""

    decoder: Decoder | None  # None for a tensor.
    x: str  # The dtype in which activations are multiplied.
    padded_k: int
    block_m: int
    mr: int
    nr: int
    l1_bytes: int  # For the block of the weight that stays in L1 while all the rows meet it.
    gemv_m: int  # Up to so many rows, the weight is multiplied in place.
    only_gemv: bool
    matrix_k: int = 0  # The columns of K that the matrix unit takes at once, or 0 on vectors.

    @property
    def integers(self) -> bool:
        return self.x in ("i8", "i16")

    @property
    def padded_m(self) -> int:
        return int(round_up(self.block_m, MATRIX_BLOCK if self.matrix_k else 1))

    @property
    def decodes(self) -> bool:
        """Whether more rows than `gemv_m` share a decoded block."""
        return not self.only_gemv and not (self.decoder and self.decoder.is_ready)

    @property
    def _decoded_step(self) -> int:
        """The bytes of a decoded K chunk with its factors, or of BLOCK_K vectors of floats."""
        if (decoder := self.decoder) and self.integers:
            return self.nr * (decoder.k_chunk + (8 if decoder.has_minimum else 4))
        return self.nr * 4 * BLOCK_K

    @property
    def decoded_steps(self) -> int:
        return max(self.l1_bytes // self._decoded_step, 1)

    def scratch(self, halves: int) -> int:
        """The tile's accumulators, and then the decoded block."""
        is_ready = self.decoder and self.decoder.is_ready
        decoded = 0 if is_ready else self.decoded_steps * self._decoded_step
        return 4 * self.nr * self.padded_m * halves + decoded

    @property
    def x_stride(self) -> int:
        """Of prepared rows, with room for terms or limbs, and not all in the same cache sets."""
        length, decoder = self.padded_k, self.decoder
        if decoder and self.integers:
            length += ceil_div(length, decoder.k_chunk) * (12 if decoder.has_minimum else 8)
        elif decoder and decoder.limbs:
            length += 3 * length // 4 + 4 * ceil_div(length, decoder.k_chunk)
        return int(round_up(length, 128)) + 64


class Tile(NamedTuple):
    """Tuning files hold the names of these fields."""

    rows: int  # BLOCK_M
    kib: int  # Of L1.


def choose_tile(problem: Problem, on_matrices: bool) -> Tile:
    # Decoding a weight to floats, or for a matrix unit, pays off over many rows.
    is_low = problem.act_quant == "int8" and not on_matrices
    rule, heights = Tile(96 if is_low else 264, _L1_KIB), [48, 96, 264]
    if problem.groups:  # The sort has cut the rows up already.
        rule, heights = rule._replace(rows=EXPERT_BLOCK_M), [EXPERT_BLOCK_M]
    others = map(Tile._make, itertools.product(heights, (16, 24, 32)))
    return tuning.choose(f"GEMM: {problem}", rule, others, tokens=512)


def on_vectors(problem: Problem, target: Target, tile: Tile) -> CpuConfig:
    decoder = _decoder(problem, target, on_matrices=False)
    x, weight = _x_dtype(problem, decoder, target), decoder.weight if decoder else None
    widest = max(target.lanes * target.vector_registers // 8, PANEL)  # 4 vectors of 32, or 2 of 16.
    return CpuConfig(
        decoder,
        x,
        _padded_k(problem, decoder),
        block_m=tile.rows,
        mr=_mr(x, target),
        nr=min(widest, round_up(problem.n, PANEL)),
        l1_bytes=tile.kib << 10,
        gemv_m=policy.cpu_gemv_rows(target, weight, integers=problem.act_quant == "int8"),
        only_gemv=problem.n <= PANEL and not decoder,
    )


def on_matrices(problem: Problem, target: Target, config: CpuConfig) -> CpuConfig:
    """The counterpart of a config on vectors."""
    decoder = _decoder(problem, target, on_matrices=True)
    nr = MATRIX_BLOCK * min(round_up(problem.n, PANEL) // MATRIX_BLOCK, 2)
    x, k = "i8" if config.integers else "bf16", matrix_k(problem, target)
    return replace(config, decoder=decoder, x=x, nr=nr, matrix_k=k)


def matrix_k(problem: Problem, target: Target) -> int:
    """0 if the target has no matrix unit that can serve."""
    decoder = _decoder(problem, target, on_matrices=True)
    if problem.n <= PANEL or (padded_k := _padded_k(problem, decoder)) % BLOCK_K:
        return 0
    if decoder and decoder.integers:
        k = math.gcd(decoder.k_chunk, padded_k, 2 * BLOCK_K)
        return k if k >= BLOCK_K and "i8" in target.matrix_products else 0
    weight = problem.weight  # Only a decoded one is rounded to bf16.
    dtypes = {problem.x.dtype, "bf16" if isinstance(weight, Packed) else weight.dtype}
    serves = dtypes == {"bf16"} and not problem.act_quant and "bf16" in target.matrix_products
    return BLOCK_K if serves else 0


def _decoder(problem: Problem, target: Target, on_matrices: bool) -> Decoder | None:
    if not isinstance(weight := problem.weight, Packed):
        return None
    integers, one_x_scale = problem.act_quant == "int8", problem.act_group == problem.k
    return Decoder(weight.type, target, integers, one_x_scale, on_matrices)


def _padded_k(problem: Problem, decoder: Decoder | None) -> int:
    return int(round_up(problem.k, math.gcd(decoder.k_chunk, BLOCK_K) if decoder else BLOCK_K))


def _x_dtype(problem: Problem, decoder: Decoder | None, target: Target) -> str:
    if decoder and decoder.integers:
        has_dots = "i8" in target.dot_products
        return "i8" if decoder.is_small or decoder.lowered or has_dots else "i16"
    if isinstance(weight := problem.weight, Packed):
        return "f32"
    if (dtype := problem.x.dtype) in target.dot_products:
        return dtype if weight.dtype == dtype else "f32"
    # A small N does not repay a pass to widen x, so each NR block widens it as it goes.
    return dtype if problem.n <= (_SMALL_N if target.isa == "avx2" else PANEL) else "f32"


def _mr(x: str, target: Target) -> int:
    if target.isa == "avx512" and not target.dot_products:
        # Pairs of small codes have 16-bit accumulators of their own. Larger codes are split in two.
        return {"i8": 3, "i16": 4}.get(x, 6)
    return 6 if target.vector_registers >= 16 else 2
