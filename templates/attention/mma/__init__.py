"""Sizes the GPU's mma.sync kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.config import Config, Problem, Schedule
from kernmill.templates.kernel import SMS
from kernmill.templates.symbolic import round_up

_WARP_COLUMNS = 320  # Of a key and a value together. With more, a warp's registers may spill.


@dataclass(frozen=True, kw_only=True)
class MmaConfig(Config):
    template = "attention/mma/flash.cc.j2"
    block_n: int
    stages: int
    row_warps: int
    column_warps: int
    copied_keys: int  # By one warp, of a tile's.
    merged_rows: int  # Those that the epilogue takes at a time.
    resident: int  # If not 0, so many blocks must fit an SM's registers.

    @property
    def entry(self) -> dict[str, Any]:
        return {"uses_fragments": True} | ({"resident": self.resident} if self.resident else {})


class Pipeline(NamedTuple):
    keys: int  # In a stage.
    stages: int


def layout_unmet(problem: Problem) -> Iterator[str]:
    if problem.layout == "split":
        if problem.block_size % (chunk := 16 // problem.cached_bytes):
            yield f"needs {problem.cache_dtype} blocks of a multiple of {chunk} keys"
        if problem.is_wide:
            yield "needs heads of at most 256"


def unmet(problem: Problem, target: Target) -> Iterator[str]:
    yield from layout_unmet(problem)
    if not any(tiling.fits(target) for tiling in _tilings(problem, target)):
        yield f"needs more shared memory for such heads than {target.name} has"


class Tiling(NamedTuple):
    """Warps share out a tile's rows and a head's columns. Those left over share out its keys."""

    problem: Problem
    pipeline: Pipeline
    warps: int = 4
    row_warps: int = 1
    column_warps: int = 1
    merges_by_warp: bool = False  # The epilogue takes one warp's rows at a time, to save room.

    @property
    def merged_rows(self) -> int:
        return 16 if self.merges_by_warp else 16 * self.row_warps

    @property
    def scratch(self) -> int:
        """The stages and partial products, whose room later holds the results to merge."""
        problem, (keys, stages) = self.problem, self.pipeline
        load_width = 32 // problem.cached_bytes * self.column_warps
        padded = [round_up(size, load_width) for size in (problem.head_size, problem.value_size)]
        held = padded[:1] if problem.layout == "latent" else padded
        stage = keys * sum(round_up(problem.cached_bytes * size, 128) for size in held) + 1024
        products = 64 * self.warps * keys * (self.column_warps > 1)
        shares = self.warps // self.row_warps // self.column_warps * self.merged_rows
        return max(stages * stage + products, 4 * shares * (padded[1] + 12))

    def fits(self, target: Target) -> bool:
        return self.scratch + 1024 <= target.shared_bytes  # The rest is for static variables.

    def resident(self, target: Target) -> int:
        problem = self.problem  # With short 16-bit heads, decode needs under 128 registers.
        is_light = problem.head_size + problem.value_size <= 128 and problem.cached_bytes == 2
        warps = 16 if is_light and not problem.mixed and self.pipeline.keys <= 64 else 12
        return min(warps // self.warps, target.shared_bytes // (self.scratch + 2048))

    def config(self, resident: int, bound: int = 0) -> MmaConfig:
        fewest_copied = 16 if self.problem.layout == "split" else 8
        rows, team = 16 * self.row_warps, 32 * self.warps
        return MmaConfig(
            schedule=Schedule(rows, resident * SMS, shortest_split=128, merge_threads=team),
            team=team,
            scratch=self.scratch,
            block_n=self.pipeline.keys,
            stages=self.pipeline.stages,
            row_warps=self.row_warps,
            column_warps=self.column_warps,
            copied_keys=max(self.pipeline.keys // self.warps, fewest_copied),
            merged_rows=self.merged_rows,
            resident=bound,
        )


def _tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    """The best first. Those after it take less shared memory."""
    tiling, columns = partial(Tiling, problem), problem.head_size + problem.value_size
    is_small = max(problem.head_size, problem.value_size) <= 128
    if problem.is_wide:
        if problem.layout == "latent" and (problem.mixed or problem.group > 16):
            for keys in (64, 32):
                yield tiling(Pipeline(keys, 2), 8, row_warps=2, column_warps=4)
        yield tiling(Pipeline(32, 2), column_warps=4)
        if columns <= 4 * _WARP_COLUMNS:
            yield tiling(Pipeline(32, 1), column_warps=4)
    elif columns > _WARP_COLUMNS:
        rows, parts = (4, 2) if problem.mixed else (1, 4)
        yield tiling(Pipeline(32, 2), rows * parts, row_warps=rows, column_warps=parts)
    elif problem.mixed:
        # With longer heads, 64 keys may spill. Hopper's choice was timed.
        if is_small and (columns <= 128 or "wgmma" in target.instructions):
            yield tiling(Pipeline(64, 2), row_warps=4)
        yield tiling(Pipeline(32, 2), row_warps=4)
    else:
        keys = 128 // problem.cached_bytes if is_small else 64
        if (deep := tiling(Pipeline(keys, 3))).resident(target) > 1:
            yield deep
        yield tiling(Pipeline(keys, 2))


def _tuned(rule: Tiling, target: Target) -> Tiling:
    pipelines = map(Pipeline._make, itertools.product((64, 128), (2, 3, 4)))
    others = {each: Tiling(rule.problem, each) for each in pipelines}
    others = {each: tiling for each, tiling in others.items() if tiling.resident(target)}
    name = f"decode: {rule.problem}"
    return others.get(tuning.choose(name, rule.pipeline, others, tokens=32, length=2048), rule)


def config(problem: Problem, target: Target) -> MmaConfig:
    tiling = next(tiling for tiling in _tilings(problem, target) if tiling.fits(target))
    if not (problem.is_wide or problem.mixed):
        tiling = _tuned(tiling, target)
    resident = max(1, tiling.resident(target))
    if not problem.mixed:
        return tiling.config(resident, bound=resident)
    by_registers = 3 if problem.head_size + problem.value_size <= 128 else 2
    bound = _prefill_bound(resident, target)
    if by_registers == 3 and target.arch == "sm_80":  # Short heads would spill to fit a fourth.
        bound = bound or 3
    return tiling.config(min(resident, by_registers), bound)


def _prefill_bound(resident: int, target: Target) -> int:
    """Prefill spills if held to three blocks. With no bound it may too, to fit one block more.

    Only the chips where it does get a bound, since that slows heads of 64 by a tenth.
    """
    is_after_hopper = "pdl" in target.instructions and "wgmma" not in target.instructions
    return min(resident, 2) if resident < 3 or is_after_hopper or target.arch == "sm_87" else 0
