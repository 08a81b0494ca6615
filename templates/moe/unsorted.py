"""The experts' layer for one token, which needs no sort: two GEMVs, and nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates import policy
from kernmill.templates.gemm import gpu_operands
from kernmill.templates.gemm.gpu_operands import BLOCK_K
from kernmill.templates.gemm.mma.gemv import Gemv, Sizes
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, View
from kernmill.templates.symbolic import Size, at_most, ceil_div

_MOST_WARPS = 16


class Routing(NamedTuple):
    """See ids.h.j2."""

    ids: View
    expert_map: View | None
    experts: int
    faults: Mapping[str, str]

    @property
    def choices(self) -> int:
        return self.ids.shape[1]

    @property
    def args(self) -> dict[str, View | None]:
        return {"ids": self.ids, "expert_map": self.expert_map}


def _needs_no_prologue(problem: Problem, target: Target) -> bool:
    is_permuted = isinstance(problem.weight, Packed) and problem.weight.type.permuted
    if is_permuted or any(gpu_operands.unmet(problem, target)):
        return False
    return not problem.act_quant or gpu_operands.gemv_quantizes(problem, target)


def when(routing: Routing, problems: tuple[Problem, Problem], target: Target) -> Size:
    """Whether a call takes this way."""
    if target.device != "cuda" or routing.choices > _MOST_WARPS:
        return 0
    if not all(_needs_no_prologue(problem, target) for problem in problems):
        return 0
    return at_most(routing.ids.shape[0], policy.UNSORTED_TOKENS)


def _gemv(template: str, sizes: Sizes, block: Gemv, in_block: int, routing: Routing) -> Launch:
    """A block has `in_block` choices."""
    problem, target = sizes.problem, sizes.target
    config = sizes.config(block._replace(warps=block.warps // in_block))
    operands = gpu_operands.unprepared(problem, target)
    gemm = replace(operands.gemm, scatters=False, routing=(routing.experts, routing.choices))
    resident = sizes.resident(block, target.processors)
    return Launch(
        template,
        units=problem.out.rows * ceil_div(problem.n, config.block_n),
        args=operands.args(problem, 1) | {"order": None, "tiles": None} | routing.args,
        writes=("out",),
        constants=operands.constants(gemm=gemm, config=config, resident=resident),
        faults=routing.faults,
        team=32 * block.warps,
        scratch=in_block * (config.smem + 4 * config.block_n),
        form="GEMV without a sort, for one token",
    )


def _summing_shape(sizes: Sizes, choices: int) -> Gemv:
    """As many warps for each choice as fit one wave."""
    problem = sizes.problem
    most = policy.gemv_k_splits(_MOST_WARPS // choices, problem.k, 2 * BLOCK_K)
    deepest = 4 if problem.bits == 4 else 2
    shapes = Gemv(1, most * choices, 2), Gemv(1, max(1, most // 2) * choices, deepest)
    fewest = Gemv(1 if problem.bits == 16 else 2, choices, 2)
    return sizes.first_that_fits(shapes, sizes.target.processors) or fewest


def launches(
    routing: Routing, first: Problem, second: Problem, shares: View | None, target: Target
) -> Iterator[Launch]:
    """`second` has the layer's result, with a row for each token."""
    choices = routing.choices
    up, down = Sizes(first, 8, choices, target), Sizes(second, 8, 1, target)
    yield _gemv("gemm/mma/gemv.cc.j2", up, up.rule(target.processors), 1, routing)
    summing = _gemv("moe/summing_gemv.cc.j2", down, _summing_shape(down, choices), choices, routing)
    yield replace(summing, args={**summing.args, "shares": shares})
