"""How a tile's kernel shares out an SM's shared memory and registers."""

from typing import NamedTuple

from kernmill.targets import Target
from kernmill.templates.gemm.config import WgmmaConfig
from kernmill.templates.gemm.gpu_operands import Operands
from kernmill.templates.gemm.sm90.heuristics import Model, Tile
from kernmill.templates.symbolic import round_up

_MOST_STAGES = 16


class Resources(NamedTuple):
    config: WgmmaConfig
    shared_bytes: int  # Of `Shared`, in pipeline.h.j2.


def _descriptors(operands: Operands, tile: Tile, gathers: bool) -> tuple[str, ...]:
    gemm, mma = operands.gemm, operands.mma
    of_x = ["x"] + ["x_tail"] * (not gemm.grouped) + ["act_scales"] * mma.block_scaled
    dense = ["weight"] + ["weight_tail"] * (gemm.n % tile.columns > 0)
    packed = [array.name for array in mma.per_block + mma.per_group]
    return *(() if gathers else of_x), *(packed or dense)


def _heights(model: Model, tile: Tile) -> tuple[int, ...]:
    """An expert may have any count of rows. Other tiles are equal, and so more than half full."""
    if model.mma.block_scaled:  # There x is wgmma's A operand, whose rows are fixed.
        return (tile.block_m,)
    fewest = 0 if model.experts else tile.block_m // 2 if tile.block_m > 64 else 16
    # Each height is code to compile and to fetch, and for a decoded weight a whole mainloop.
    kinds = bool(model.experts) + model.mma.decoded
    step = 32 if kinds and tile.block_m > 128 // kinds else 16
    return tuple(reversed(range(tile.block_m, fewest, -step)))


def _stage_bytes(operands: Operands, tile: Tile) -> int:
    mma, panels = operands.mma, tile.columns // 16
    blocks = 2 if mma.narrow else 1
    sizes = [blocks * panels * array.bytes for array in mma.per_block] or [128 * tile.columns]
    sizes += [panels * array.bytes for array in mma.per_group]
    sizes += [128 * tile.block_m, (4 * tile.block_m + 16) * mma.block_scaled]
    return round_up(sum(round_up(size, 128) for size in sizes), 1024)


def plan(operands: Operands, tile: Tile, model: Model, gathers: bool, target: Target) -> Resources:
    gemm, mma, block_m = operands.gemm, operands.mma, tile.block_m
    descriptors, stage = _descriptors(operands, tile, gathers), _stage_bytes(operands, tile)
    small = (max(4 * len(gemm.hook.by("row")), 1) + 4 * gathers + 4 * gemm.scatters) * block_m
    small += max(4 * len(gemm.hook.by("column")), 1) * tile.columns
    small += 128 * len(descriptors) + 68 * _MOST_STAGES

    def beside_stages(stored_rows: int) -> int:
        return round_up(small + 2 * stored_rows * tile.columns, 1024)

    def stages(stored_rows: int) -> int:
        return min(_MOST_STAGES, (target.shared_bytes - beside_stages(stored_rows)) // stage)

    # Results leave in several rounds where a long mainloop gains a fourth stage by it.
    enough, parts = 4 if model.k_blocks >= 48 else 3, () if mma.block_scaled else (128, 96, 64)
    choices = [block_m, *(rows for rows in parts if block_m % rows == 0)]
    stored_rows = max(choices, key=lambda rows: (min(stages(rows), enough), rows))
    is_tight = mma.narrow == "fp8" or (mma.decoded and block_m * tile.bands == 256 > block_m)
    config = WgmmaConfig(
        _heights(model, tile),
        tile.multipliers,
        tile.bands,
        stages(stored_rows),
        stored_rows,
        descriptors,
        producer_registers=40 if is_tight else 56,
        gather_warps=2 * gathers,
        has_copy_of_x="gathered" in operands.x,
    )
    return Resources(config, config.stages * stage + beside_stages(stored_rows))
