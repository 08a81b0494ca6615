"""Launches the GEMV, and picks its shape on NVIDIA's chips."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import policy, tuning
from kernmill.templates.gemm import gpu, gpu_operands
from kernmill.templates.gemm.config import GemvConfig
from kernmill.templates.gemm.gpu import Bucket, Card, MRange
from kernmill.templates.gemm.gpu_operands import BLOCK_K, Operands
from kernmill.templates.gemm.mma import fp4
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed
from kernmill.templates.symbolic import Size, ceil_div, round_up

_LONG_K = 4096
_QUANTIZED_ROWS = 8  # A GEMV for more is faster with a launch that quantizes x.


class Gemv(NamedTuple):
    """Tuning files hold the names of these fields."""

    panels: int  # Of 16 columns. More of them share each load of x, but leave fewer blocks.
    warps: int
    depth: int


def ranges(grouped: bool, limit: int) -> tuple[MRange, ...]:
    low = 4 if grouped else 8  # Some experts get more than the mean.
    return gpu.up_to(limit, (MRange(0, low, 8), MRange(low, None, 16)))


def _words(problem: Problem) -> int:
    """About how many of a lane's registers the codes of a K block take."""
    if not isinstance(problem.weight, Packed):
        return problem.bits
    if problem.act_quant in fp4.MODES:
        return 18  # Two blocks, with their scales.
    return 8 if problem.weight.type.sparse else problem.weight.type.low_bits


class Sizes(NamedTuple):
    """What a GEMV's shape is chosen for."""

    problem: Problem
    block_m: int
    matrices: int  # That a call reads at least, or 0 for as many as the routing picks.
    target: Target

    @classmethod
    def of(cls, bucket: Bucket, target: Target) -> "Sizes":
        groups = bucket.problem.groups
        matrices = 0 if groups and groups.stack.routed else min(bucket.experts, 8)
        return cls(bucket.problem, bucket.range.block_m, matrices, target)

    @property
    def quantizes(self) -> bool:
        is_few = self.block_m <= _QUANTIZED_ROWS
        return is_few and gpu_operands.gemv_quantizes(self.problem, self.target)

    def blocks_a_processor(self, sms: int, panels: int) -> int:
        return ceil_div(ceil_div(self.problem.n, 16 * panels) * self.matrices, sms)

    def _is_narrow(self, shape: Gemv) -> bool:
        return self.problem.bits < 4 and shape.depth > 1 and self.block_m == 8

    def _margin(self, shape: Gemv) -> int:
        """Registers for more than codes of 4 or 8 bits and scales. Hopper's one wave was timed."""
        if "wgmma" in self.target.instructions and self.matrices:
            return 0
        others = len(gpu_operands.per_group(self.problem)[1:]) + (self.problem.bits % 4 > 0)
        return 2 * others * shape.depth * shape.panels + 8 * (others > 0)

    def room(self, shape: Gemv) -> int:
        """The blocks that a multiprocessor's registers hold, by an estimate of a thread's needs."""
        octets, codes = self.block_m // 8, shape.panels * _words(self.problem)
        rest = (1 if self._is_narrow(shape) else shape.depth) * (2 * shape.panels + 8 * octets)
        rest += self._margin(shape) + 8 * octets * self.quantizes
        rest += 8 * (octets - 1) * gpu_operands.has_blocks(self.problem)
        registers = round_up(44 + shape.depth * codes + rest + 4 * shape.panels * octets, 8)
        return 4 * (512 // registers) // shape.warps

    def first_that_fits(self, shapes: Iterable[Gemv], sms: int) -> Gemv | None:
        """With all its blocks running at once. A second wave would be a thin one."""
        blocks = partial(self.blocks_a_processor, sms)
        return next((shape for shape in shapes if self.room(shape) >= blocks(shape.panels)), None)

    def rule(self, sms: int) -> Gemv:
        shape = self._for_one_wave(sms) if self.matrices else self._for_many_waves()
        across = self._across(shape)
        splits = policy.gemv_k_splits(shape.warps // across, self.problem.k, BLOCK_K * shape.depth)
        return shape._replace(warps=splits * across)

    def _for_one_wave(self, sms: int) -> Gemv:
        problem, blocks = self.problem, partial(self.blocks_a_processor, sms)
        # Two panels share their loads of x, unless that leaves the processors unevenly loaded.
        panels = 2 if 2 * blocks(2) <= 1.15 * blocks(1) else problem.halves
        is_light = problem.bits == 8 and self.block_m == 8 and not problem.groups
        if gpu_operands.is_sparse(problem):
            return Gemv(panels, 8, 2)
        if problem.bits == 16 or (is_light and not self.quantizes):  # x is little of the work.
            return Gemv(1, 8 * (problem.halves if problem.k >= _LONG_K else 1), 2)
        sizes = [(16, 2)] * (problem.bits < 4 or self.quantizes)
        sizes += [(16, 1), (8, 2), (8, 1), (4, 2), (4, 1)] + [(2, 2)] * (problem.bits < 8)
        depth = 1 + self.quantizes
        shapes = (Gemv(panels, *size) for size in sizes if size[1] >= depth)
        return self.first_that_fits(shapes, sms) or Gemv(panels, 4, depth)

    @property
    def _long_splits(self) -> int:
        """Each long enough to be worth its start and its share of the epilogue."""
        shortest = 256 * (self.problem.halves if self.problem.bits == 16 else 2)
        return 1 << min(8, max(1, self.problem.k // shortest)).bit_length() - 1

    def _for_many_waves(self) -> Gemv:
        problem = self.problem
        panels = 1 if problem.bits == 16 else 4 if problem.bits <= 4 and problem.k <= 512 else 2
        return Gemv(panels, max(4, self._long_splits * ceil_div(problem.halves, panels)), 2)

    def _across(self, shape: Gemv) -> int:
        spare = 1 if self.matrices else min(shape.warps // self._long_splits, 4)
        return max(spare, ceil_div(self.problem.halves, shape.panels))

    def config(self, shape: Gemv, prefetches: bool = False) -> GemvConfig:
        across, depth = self._across(shape), round_up(shape.depth, 1 + self.quantizes)
        sizes = self.block_m, shape.panels, depth, across, shape.warps // across
        return GemvConfig(*sizes, self._is_narrow(shape), prefetches)

    def resident(self, shape: Gemv, sms: int) -> int:
        """The blocks that the compiler must leave room for."""
        blocks = self.blocks_a_processor(sms, self.config(shape).block_n // 16)
        return max(1, min(blocks, self.room(shape)) if self.matrices else self.room(shape))


def _shapes(bucket: Bucket, target: Target) -> Iterator[tuple[Gemv, Card]]:
    """A tuned shape serves every card."""
    sizes = Sizes.of(bucket, target)
    others = (
        shape
        for shape in map(Gemv._make, itertools.product((1, 2, 4), (2, 4, 8, 16), (1, 2)))
        if shape.panels * shape.depth * bucket.problem.bits <= 64 and sizes.room(shape)
        if sizes.config(shape).smem <= target.shared_bytes
    )
    rule = sizes.rule(target.processors)
    shape = tuning.choose(bucket.tuning_key("GEMV"), rule, others, tokens=bucket.tokens)
    for card in gpu.cards(target):
        yield sizes.rule(card.sms) if shape == rule else shape, card


def quantizing(buckets: Iterable[Bucket], target: Target) -> Size:
    """Whether a call takes a GEMV that needs no launch to quantize x."""
    return sum(bucket.when for bucket in buckets if Sizes.of(bucket, target).quantizes)


def launches(buckets: Iterable[Bucket], operands: Operands, target: Target) -> Iterator[Launch]:
    for bucket in buckets:
        problem, sizes = bucket.problem, Sizes.of(bucket, target)
        own = gpu_operands.unprepared(problem, target) if sizes.quantizes else operands
        for shape, cards in gpu.by_choice(_shapes(bucket, target)).items():
            blocks = sizes.blocks_a_processor(cards[0].sms, sizes.config(shape).block_n // 16)
            prefetches = problem.bits < 16 and not problem.groups and blocks * shape.warps <= 16
            prefetches &= "bulk_prefetch" in target.instructions and not operands.mma.fp4
            config, resident = sizes.config(shape, prefetches), sizes.resident(shape, cards[0].sms)
            on_cards = bucket._replace(cards=cards)
            yield launch(on_cards, own, config, resident=resident, looks_ahead=prefetches)


def launch(bucket: Bucket, operands: Operands, config: GemvConfig, **entry: int) -> Launch:
    """`entry` has the variables of the kernel's entry point."""
    problem = bucket.problem
    return Launch(
        "gemm/mma/gemv.cc.j2",
        units=problem.tiles(config.block_m) * ceil_div(problem.n, config.block_n),
        args=operands.args(problem, config.block_m),
        writes=("out",),
        constants=operands.constants(config=config, **entry),
        team=32 * config.warps,
        scratch=config.smem,
        when=bucket.when,
        form=f"GEMV for {bucket.sizes}",
    )
