"""Launches the reduction of split-K partials."""

from dataclasses import replace

from kernmill.templates.gemm.config import GemmConfig
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, ceil_div


def reduce_split_k(gemm: GemmConfig, partials: View, out: View, when: Size) -> Launch:
    return Launch(
        "gemm/scheduler/split_k_reduce.cc.j2",
        units=out.rows * ceil_div(gemm.n, 8 * 128),
        args={"partials": partials, "out": out, "m": out.rows, "height": 1, **gemm.hook.args},
        writes=("out",),
        constants={"gemm": replace(gemm, packed=True)},
        team=128,
        brief=True,
        when=when,
    )
