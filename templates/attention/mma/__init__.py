"""Sizes the GPU's mma.sync kernel."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.config import Config, Shape
from kernmill.templates.kernel import SMS
from kernmill.templates.symbolic import round_up

_WARP_COLUMNS = 320  # Of a key and a value together. With more, a warp's registers may spill.


class Pipeline(NamedTuple):
    keys: int  # In a stage.
    stages: int


def layout_unmet(shape: Shape) -> Iterator[str]:
    if shape.layout == "split":
        if shape.block_size % (chunk := 16 // _element(shape)):
            yield f"needs {shape.cache_dtype} blocks of a multiple of {chunk} keys"
        if shape.is_wide:
            yield "needs heads of at most 256"


def unmet(shape: Shape, target: Target) -> Iterator[str]:
    yield from layout_unmet(shape)
    if not any(cut.fits(target) for cut in _cuts(shape, target)):
        yield f"needs more shared memory for such heads than {target.name} has"


class Cut(NamedTuple):
    """Warps share out a tile's rows and a head's columns. Those left over share out its keys."""

    shape: Shape
    pipeline: Pipeline
    warps: int = 4
    row_warps: int = 1
    column_warps: int = 1

    @property
    def scratch(self) -> int:
        return self.smem_for(shares=self.warps // self.column_warps)

    def smem_for(self, shares: int) -> int:
        """The stages and partial products, whose room later holds `shares` of results to merge."""
        shape, (keys, stages), padded = self.shape, self.pipeline, self.padded
        held, element = padded[:1] if shape.layout == "latent" else padded, _element(shape)
        stage = keys * sum(round_up(element * size, 128) for size in held) + 1024
        products = 64 * self.warps * keys * (self.column_warps > 1)
        return max(stages * stage + products, 64 * shares * (padded[1] + 12))

    @property
    def padded(self) -> list[int]:
        load_width = 32 // _element(self.shape) * self.column_warps
        return [
            round_up(size, load_width) for size in (self.shape.head_size, self.shape.value_size)
        ]

    def fits(self, target: Target) -> bool:
        return self.scratch + 1024 <= target.shared_bytes  # The rest is for static variables.

    def resident(self, target: Target) -> int:
        return min(12 // self.warps, target.shared_bytes // (self.scratch + 2048))

    def config(self, resident: int, scratch: int, constants: Mapping[str, Any]) -> Config:
        fewest_copied = 16 if self.shape.layout == "split" else 8
        own = self.pipeline._asdict() | {
            "row_warps": self.row_warps,
            "column_warps": self.column_warps,
            "copied_keys": max(self.pipeline.keys // self.warps, fewest_copied),
        }
        return Config(
            "attention/mma/flash.cc.j2",
            block_m=16 * self.row_warps,
            wanted_units=resident * SMS,
            shortest_split=128,
            balanced=not self.shape.mixed,
            team=32 * self.warps,
            scratch=scratch,
            constants=(*own.items(), *constants.items()),
        )


def _element(shape: Shape) -> int:
    return DTYPES[shape.cache_dtype].size


def _cuts(shape: Shape, target: Target) -> Iterator[Cut]:
    """The best first. Those after it take less shared memory."""
    cut, columns = partial(Cut, shape), shape.head_size + shape.value_size
    is_small = max(shape.head_size, shape.value_size) <= 128
    if shape.is_wide:
        if shape.layout == "latent" and (shape.mixed or shape.group > 16):
            yield from (cut(Pipeline(keys, 2), 8, row_warps=2, column_warps=4) for keys in (64, 32))
        yield cut(Pipeline(32, 2), column_warps=4)
        if columns <= 4 * _WARP_COLUMNS:
            yield cut(Pipeline(32, 1), column_warps=4)
    elif columns > _WARP_COLUMNS:
        rows, parts = (4, 2) if shape.mixed else (1, 4)
        yield cut(Pipeline(32, 2), rows * parts, row_warps=rows, column_warps=parts)
    elif shape.mixed:
        # With longer heads, 64 keys may spill. Hopper's choice was timed.
        if is_small and (columns <= 128 or "wgmma" in target.instructions):
            yield cut(Pipeline(64, 2), row_warps=4)
        yield cut(Pipeline(32, 2), row_warps=4)
    else:
        keys = 128 // _element(shape) if is_small else 64
        if (deep := cut(Pipeline(keys, 3))).resident(target) > 1:
            yield deep
        yield cut(Pipeline(keys, 2))


def _tuned(rule: Cut, target: Target) -> Cut:
    pipelines = map(Pipeline._make, itertools.product((64, 128), (2, 3, 4)))
    others = {
        pipeline: cut
        for pipeline in pipelines
        if (cut := Cut(rule.shape, pipeline)).resident(target)
    }
    pipeline = tuning.choose(f"decode: {rule.shape}", rule.pipeline, others, tokens=32, length=2048)
    return others.get(pipeline, rule)


def config(shape: Shape, target: Target) -> Config:
    cut = next(cut for cut in _cuts(shape, target) if cut.fits(target))
    if not (shape.is_wide or shape.mixed):
        cut = _tuned(cut, target)
    resident = max(1, cut.resident(target))
    return cut.config(resident, cut.scratch, _launch_bounds(shape, resident, target))


def _launch_bounds(shape: Shape, resident: int, target: Target) -> dict[str, int]:
    """Prefill spills if held to three blocks. With no bound it may too, to fit one block more.

    Only the chips where it does get a bound, since that slows heads of 64 by a tenth.
    """
    if not shape.mixed:
        return {"resident": resident}
    is_after_hopper = "pdl" in target.instructions and "wgmma" not in target.instructions
    needs_bound = resident < 3 or is_after_hopper or target.arch == "sm_87"
    return {"resident": min(resident, 2)} if needs_bound else {}
