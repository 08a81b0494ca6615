"""Sizes the CPU's vector kernels."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.config import MOST_SPLITS, Config, Problem, Schedule
from kernmill.templates.symbolic import least, round_up, symbol

_THREADS = symbol("cpu.threads")
_MOST_ROW_STATES = 256  # They stay in L2.
_MATRIX_BLOCK = 32  # A matrix unit takes multiples of so many rows, keys and columns.
# Many units even out a ragged batch, but each split starts with nothing fetched.
_MOST_SPLITS = least(4 * _THREADS, MOST_SPLITS)
_schedule = partial(Schedule, wanted_units=16 * _THREADS, most_splits=_MOST_SPLITS)


@dataclass(frozen=True, kw_only=True)
class VectorConfig(Config):
    template = "attention/cpu/flash.cc.j2"
    run: int  # The keys that decode reads side by side.
    block_n: int = 0  # Of prefill. Without that, 0.
    wide: int = 0  # The vectors across a Q block's rows.
    matrix: int = 0  # If not 0, prefill runs on a matrix unit, in blocks of this size.


@dataclass(frozen=True, kw_only=True)
class SplitConfig(Config):
    template = "attention/cpu/x_split.cc.j2"
    block_n: int = 128


class Tile(NamedTuple):
    rows: int
    keys: int


def config(problem: Problem, target: Target) -> Config:
    if problem.layout == "split":
        return _split(problem)
    lanes = target.lanes
    widths = round_up(problem.head_size, 2 * lanes) + round_up(problem.value_size, lanes)
    run = 8 if problem.kv_heads * problem.head_size >= 512 else 16  # A run is several KiB.
    fills_q_blocks = problem.is_wide and problem.group >= (16 if target.isa == "avx2" else 33)
    if not problem.mixed and not fills_q_blocks:  # Else MLA: like prefill.
        run = tuning.choose(f"decode: {problem}", run, (4, 8, 16), tokens=16, length=1024)
        # The KV heads lie together, so one thread streams through them.
        schedule = _schedule(problem.group, shortest_split=64, heads_together=problem.kv_heads)
        scratch = problem.heads * _row_state(problem, widths, lanes)
        return VectorConfig(schedule=schedule, scratch=scratch, run=run)
    wide = 3 if target.vector_registers >= 16 else 1
    if problem.is_wide:  # Q blocks of 16 or 64 rows divide MLA's heads.
        wide = target.vector_registers // 8
        rows, keys = Tile(8 * lanes, 64)
    else:
        others = map(Tile._make, itertools.product((96, 192, 384), (32, 64, 128)))
        tile = Tile(384, 128) if lanes > 8 else Tile(192, 64)  # AVX-512 comes with an L2 of 1 MiB.
        rows, keys = tuning.choose(f"prefill: {problem}", tile, others, tokens=1024, length=1024)
    matrix = _MATRIX_BLOCK if problem.cache_dtype == "bf16" in target.matrix_products else 0
    if matrix:
        rows, wide = round_up(rows, matrix), matrix // lanes
        widths = round_up(problem.head_size, matrix) + round_up(problem.value_size, matrix)
    gathered = min(wide * lanes // 2, _MOST_ROW_STATES // problem.kv_heads)
    gathered *= problem.mixed and problem.kv_heads > 1 and gathered >= problem.group
    gathered *= not problem.k_new  # Its heads lie otherwise than a cache's.
    q_blocks = 4 * ((rows + keys) * widths + wide * lanes * keys + rows * (2 + _row_words(problem)))
    wanted = (4 if problem.mixed else 2) * _THREADS  # MLA has large partials to merge.
    return VectorConfig(
        schedule=_schedule(rows, wanted_units=wanted, gathered_rows=gathered),
        scratch=max(q_blocks, problem.kv_heads * gathered * _row_state(problem, widths, lanes)),
        run=run,
        block_n=keys,
        wide=wide,
        matrix=matrix,
    )


def _row_words(problem: Problem) -> int:
    """Of a `Row`: see variants/hooks.h.j2."""
    return 5 + len(problem.row_operands)


def _row_state(problem: Problem, widths: int, lanes: int) -> int:
    """The bytes of a `RowState`: see decode.h.j2."""
    return 4 * (widths + 16 + lanes + round_up(1 + _row_words(problem), lanes))


def split_unmet(problem: Problem) -> Iterator[str]:
    if problem.block_size not in (8, 16, 32, 64):
        yield f"needs blocks of 8, 16, 32 or 64 keys, not {problem.block_size}"


def _split(problem: Problem) -> SplitConfig:
    rows, page = 2 * problem.group, problem.head_size * problem.block_size  # With spare rows.
    row = _row_state(problem, 5 * problem.head_size + SplitConfig.block_n, lanes=16)
    return SplitConfig(schedule=_schedule(problem.group), scratch=rows * row + 4 * page)
