"""Sizes Hopper's kernel for prefill, mixed batches and MLA."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention import mma
from kernmill.templates.attention.config import Config, Problem, Schedule
from kernmill.templates.attention.launches import problem_of
from kernmill.templates.kernel import SMS, Call, hopper, tensor_core_dtype
from kernmill.templates.symbolic import round_up


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(Config):
    template = "attention/sm90/wgmma.cc.j2"
    block_n: int
    stages: int
    producer_registers: int  # Of a thread. The consumers get the rest.
    is_latent: bool  # The consumers have the same rows, and half of the values' columns each.
    has_own_values: bool  # Those of MLA are widened from keys that stay in fp8.

    @property
    def entry(self) -> dict[str, Any]:
        return {"resident": 1}


def _is_latent(problem: Problem) -> bool:
    """MLA's accumulators need two warpgroups, and its values fit only as part of its keys."""
    fits = round_up(problem.value_size, 128) <= round_up(problem.head_size, 64)
    return problem.is_wide and problem.layout == "latent" and fits


def _has_many_rows(problem: Problem) -> bool:
    return problem.mixed or (_is_latent(problem) and (problem.group > 32 or problem.act_quant))


def unmet(call: Call, target: Target) -> Iterator[str]:
    problem = problem_of(call)
    yield from hopper(target)
    yield from tensor_core_dtype(call["q"])
    if not (_has_many_rows(problem) or problem.can_cascade):
        yield "needs query_start: with one query a sequence, memory is the limit"
    if problem.is_wide and not _is_latent(problem):
        yield "needs heads of at most 256, unless values are the start of their keys"


def _producer_registers(problem: Problem) -> int:
    """Widening fp8 takes some. A hook on every score needs them more, in the consumers."""
    if problem.parts("score_mod"):
        return 56 if problem.is_surveyed else 40
    if problem.cached_bytes == 2 and not problem.is_wide:  # With more, the consumers would spill.
        return 56
    return 88 if problem.cached_bytes == 1 and problem.value_size <= 128 else 72


def config(problem: Problem, target: Target) -> Config:
    if not _has_many_rows(problem):  # Decode, after its shared prefix.
        return mma.config(problem, target)
    head, value = round_up(problem.head_size, 64), round_up(problem.value_size, 64)
    if is_latent := _is_latent(problem):
        rows, keys, value = 64, 64, round_up(value, 128) * problem.act_quant
    else:
        rule = 128 if head <= 192 and value <= 128 else 64  # As many as registers and stages allow.
        rows, keys = 128, tuning.choose(f"prefill: {problem}", rule, [64], tokens=4096, length=2048)
    handed_over = 2 * rows * keys + 1024 if is_latent else 0  # P and its rescales.
    k_stage = keys * (round_up(head, 128) if problem.act_quant else 2 * head)
    rest, stage = 2 * rows * head + handed_over + 1024, k_stage + 2 * keys * value
    if has_own_values := is_latent and problem.act_quant:  # They have a single stage.
        rest, stage = rest + stage - k_stage, k_stage
    stages = min(4, (target.shared_bytes - rest) // stage)
    return WgmmaConfig(
        schedule=Schedule(rows, SMS, persistent=True, merge_threads=256, merge_loads=16),
        team=384,
        scratch=rest + stages * stage,
        block_n=keys,
        stages=stages,
        producer_registers=_producer_registers(problem),
        is_latent=is_latent,
        has_own_values=has_own_values,
    )
