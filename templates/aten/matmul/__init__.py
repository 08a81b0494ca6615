"""Batches of products that `linear` cannot take: of dynamic sizes, or with b's rows along N."""

from collections.abc import Iterator

from kernmill.targets import Target
from kernmill.templates.kernel import Call, Launch
from kernmill.templates.symbolic import at_most, ceil_div, least, most, round_up, symbol

_BLOCK_M, _BLOCK_N, _STEPS, _GEMV_M, _GEMV_N = 264, 256, 96, 4, 4096
_GPU_TILE = 64


def on_cpu(call: Call, target: Target) -> Iterator[Launch]:
    (batch, m, n), along_n = call["out"].shape, call["b"].strides[2] == 1
    tiles = most(ceil_div(m, _BLOCK_M), 1)
    widest = _BLOCK_N + (_GEMV_N - _BLOCK_N) * at_most(m, _GEMV_M) * int(along_n)
    # Enough blocks of columns for every thread to get as many.
    multiple = ceil_div(symbol("cpu.threads"), most(batch * tiles, 1))
    columns = round_up(ceil_div(most(n, 1), round_up(ceil_div(most(n, 1), widest), multiple)), 64)
    sizes = {"block_m": _BLOCK_M, "block_n": _BLOCK_N, "steps": _STEPS, "gemv_m": _GEMV_M}
    yield call.launch(
        "aten/matmul/cpu.cc.j2",
        least(m, tiles) * batch * ceil_div(n, columns),
        args={"height": ceil_div(m, tiles), "columns": columns},
        constants=sizes | {"along_n": along_n},
        scratch=4 * (_BLOCK_M * _BLOCK_N + _STEPS * (_BLOCK_M + 64)),
    )


def on_gpu(call: Call, target: Target) -> Iterator[Launch]:
    batch, m, n = call["out"].shape
    units = batch * ceil_div(m, _GPU_TILE) * ceil_div(n, _GPU_TILE)
    constants = {"tile": _GPU_TILE, "along_n": call["b"].strides[2] == 1}
    yield call.launch("aten/matmul/gpu.cc.j2", units, constants=constants, team=256)


def transposed(call: Call, target: Target) -> Iterator[Launch]:
    batch, k, n = call["b"].shape
    units = batch * ceil_div(k, _GPU_TILE) * ceil_div(n, _GPU_TILE)
    yield call.launch(
        "aten/matmul/transpose.cc.j2", units, constants={"tile": _GPU_TILE}, team=256, brief=True
    )
