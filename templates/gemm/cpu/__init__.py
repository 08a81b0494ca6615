"""Launches the CPU's kernel: on vectors, and for many rows on a matrix unit if there is one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kernmill.runtime.weights.layouts import PANEL
from kernmill.targets import Target
from kernmill.templates import policy
from kernmill.templates.gemm.cpu import config as configs
from kernmill.templates.gemm.cpu import decoder
from kernmill.templates.gemm.cpu.config import EXPERT_BLOCK_M, MATRIX_BLOCK, CpuConfig
from kernmill.templates.gemm.problem import Backend, Problem
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, temporary
from kernmill.templates.symbolic import Size, at_most, ceil_div, least, most, round_up, symbol

_LOWEST_TILE = 16
_STREAMS = 4  # Memory is fastest when a core reads at least so many at once.


def _launches(problem: Problem, target: Target) -> Iterator[Launch]:
    m, experts = problem.out.rows, problem.weight.shape[0] if problem.groups else 1
    has_matrices = configs.matrix_k(problem, target) > 0
    config = configs.on_vectors(problem, target, configs.choose_tile(problem, has_matrices))
    form = "integer dot products" if config.integers else "GEMV for a few rows, else GEMM"
    gemv = replace(config, only_gemv=True)
    few: Size = 0
    if has_matrices:
        few = at_most(m, policy.cpu_vector_rows(gemv.gemv_m, experts, grouped=bool(problem.groups)))
        yield from _gemm(problem, target, gemv, few, "vector dot products for a few rows")
        config, form = configs.on_matrices(problem, target, config), "matrix products for many rows"
    elif target.isa == "avx2" and config.integers and problem.n > PANEL:
        # Memory limits this GEMV, and an NR block of one panel would not keep it busy.
        gemv = replace(gemv, nr=min(_STREAMS * PANEL, round_up(problem.n, PANEL)))
        few = at_most(m, max(experts // 4, 1))
        yield from _gemm(problem, target, gemv, few, "vector dot products for one row")
    yield from _gemm(problem, target, config, 1 - few, form)


def _gemm(
    problem: Problem, target: Target, config: CpuConfig, when: Size, form: str
) -> Iterator[Launch]:
    x, limbs = problem.x, config.decoder and config.decoder.limbs
    is_as_given = (x.dtype, problem.k) == (config.x, config.padded_k)
    if config.matrix_k or problem.act_quant or limbs or not is_as_given:
        yield (preparation := _prepare(problem, config, when))
        x = preparation.args["values"]
    height, columns = _height(problem, config), _columns(problem, config, target)
    yield Launch(
        "gemm/cpu/gemm.cc.j2",
        units=problem.tiles(height) * ceil_div(problem.n // problem.halves, columns),
        args={"x": x, **problem.args(height), "columns": columns},
        writes=("out",),
        constants={"gemm": problem.config(gathered=config.matrix_k > 0), "config": config},
        work=PANEL * problem.k,
        scratch=config.scratch(problem.halves),
        when=when,
        form=form,
    )


def _prepare(problem: Problem, config: CpuConfig, when: Size) -> Launch:
    rows, order, spare = problem.x.rows, None, 0
    if config.matrix_k:  # It reads whole blocks of evenly spaced rows.
        spare = MATRIX_BLOCK - 1
        if problem.groups and problem.groups.fanout:
            rows, order = problem.out.rows, problem.groups.order
    values = temporary(config.x, (rows + spare) * when, config.x_stride)
    return Launch(
        "gemm/cpu/prepare.cc.j2",
        units=rows,
        args={"x": problem.x, "values": values, "order": order, **problem.quantizer_args()},
        writes=("values",),
        constants={"gemm": problem.config(), "config": config, "quantizer": problem.quantizer},
        work=problem.k,
        when=when,
    )


def _height(problem: Problem, config: CpuConfig) -> Size:
    """Tiles are equally high, and with few NR blocks, enough to keep all threads busy."""
    m, wanted = (
        problem.out.rows,
        ceil_div(2 * symbol("cpu.threads"), ceil_div(problem.n // problem.halves, config.nr)),
    )
    tiles = least(round_up(ceil_div(m, config.block_m), wanted), ceil_div(m, _LOWEST_TILE))
    return round_up(most(ceil_div(m, most(tiles, 1)), 1), MATRIX_BLOCK if config.matrix_k else 1)


def _columns(problem: Problem, config: CpuConfig, target: Target) -> Size:
    """A tensor's GEMV can take less than an NR block, and so share a small weight out."""
    if config.decoder or problem.groups or config.matrix_k:
        return config.nr
    narrow, narrows = PANEL if problem.n > PANEL else 4, at_most(problem.out.rows, config.gemv_m)
    if problem.n <= PANEL and target.isa == "avx2":  # A second thread costs more than it saves.
        narrows *= at_most(3, problem.out.rows)
    return config.nr - (config.nr - narrow) * narrows


def _unmet(problem: Problem, target: Target) -> Iterable[str]:
    return decoder.unmet(problem.weight.type) if isinstance(problem.weight, Packed) else ()


BACKEND = Backend(_launches, lambda rows, stack: EXPERT_BLOCK_M, _unmet, has_gating=True)
