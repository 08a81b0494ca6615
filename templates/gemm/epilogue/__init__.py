"""Launches the reduction of split-K partials."""

from kernmill.templates.gemm.problem import Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, ceil_div


def reduce_split_k(
    problem: Problem, partials: View, when: Size, splits: int = 0, bias: View | None = None
) -> Launch:
    """Finish a split-K GEMM. Without `splits`, their count is found at run time."""
    return Launch(
        "gemm/epilogue/split_k_reduce.cc.j2",
        units=problem.out.rows * ceil_div(problem.n, 8 * 128),
        args={"partials": partials, "bias": bias, "out": problem.out},
        writes=("out",),
        constants={"n": problem.n, "splits": splits},
        team=128,
        brief=True,
        when=when,
    )
