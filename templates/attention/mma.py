"""Sizes the GPU's mma.sync kernel."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates import tuning
from kernmill.templates.attention.skeleton import Shape, Skeleton
from kernmill.templates.symbolic import round_up

_MOST_COLUMNS = 1152  # Of a key and a value together. More would leave the registers.


class Ring(NamedTuple):
    keys: int  # In a stage.
    stages: int


def layout_unmet(shape: Shape) -> Iterator[str]:
    if shape.layout == "split":
        if shape.block_size % (piece := 16 // _element(shape)):
            yield f"needs {shape.cache_dtype} blocks of a multiple of {piece} keys"
        if shape.is_wide:
            yield "needs heads of at most 256"


def unmet(shape: Shape, target: Target) -> Iterator[str]:
    yield from layout_unmet(shape)
    if not any(cut.fits(target) for cut in _cuts(shape, target)):
        yield f"needs more shared memory for such heads than {target.name} has"


class _Cut(NamedTuple):
    """Warps share out a tile's rows, or when decoding its keys, or a wide head's columns."""

    shape: Shape
    warps: int
    row_warps: int
    ring: Ring

    @property
    def scratch(self) -> int:
        shape, (keys, stages), padded = self.shape, self.ring, _padded(self.shape)
        held, element = padded[:1] if shape.layout == "latent" else padded, _element(shape)
        stage = keys * sum(round_up(element * size, 128) for size in held) + 1024
        products = 64 * self.warps * keys * shape.is_wide
        shares = 64 * self.warps // _column_warps(shape) * (padded[1] + 12)
        return max(stages * stage + products, shares)

    def fits(self, target: Target) -> bool:
        return self.scratch + 1024 <= target.shared_bytes  # The rest is for static variables.

    def resident(self, target: Target) -> int:
        return min(12 // self.warps, target.shared_bytes // (self.scratch + 2048))


def _element(shape: Shape) -> int:
    return DTYPES[shape.cache_dtype].size


def _column_warps(shape: Shape) -> int:
    return 4 if shape.is_wide else 1


def _padded(shape: Shape) -> list[int]:
    span = 32 // _element(shape) * _column_warps(shape)
    return [round_up(size, span) for size in (shape.head_size, shape.value_size)]


def _cuts(shape: Shape, target: Target) -> Iterator[_Cut]:
    """The best first. Those after it take less shared memory."""
    cut, is_small = partial(_Cut, shape), max(_padded(shape)) <= 128
    if shape.is_wide:
        if shape.layout == "latent" and (shape.mixed or shape.group > 16):
            yield cut(8, 2, Ring(64, 2))
        yield cut(4, 1, Ring(32, 2))
        if sum(_padded(shape)) <= _MOST_COLUMNS:
            yield cut(4, 1, Ring(32, 1))
    elif shape.mixed:
        if is_small and (long := cut(4, 4, Ring(64, 2))).resident(target) > 1:
            yield long
        yield from (cut(4, 4, Ring(32, 2)), cut(2, 2, Ring(16, 2)))
    else:
        keys = 128 // _element(shape) if is_small else 64
        if (deep := cut(4, 1, Ring(keys, 3))).resident(target) > 1:
            yield deep
        yield from (cut(4, 1, Ring(keys, 2)), cut(4, 1, Ring(64, 2)))
        yield from (cut(2, 1, Ring(32, stages)) for stages in (3, 2, 1))


def _tuned(rule: _Cut, target: Target) -> _Cut:
    rings = map(Ring._make, itertools.product((16 * rule.warps, 32 * rule.warps), (2, 3, 4)))
    others = (ring for ring in rings if rule._replace(ring=ring).resident(target))
    ring = tuning.choose(f"decode: {rule.shape}", rule.ring, others, tokens=32, length=2048)
    return rule._replace(ring=ring)


def skeleton(shape: Shape, target: Target) -> Skeleton:
    cut = next(cut for cut in _cuts(shape, target) if cut.fits(target))
    if not (shape.is_wide or shape.mixed):
        cut = _tuned(cut, target)
    resident = max(1, cut.resident(target))
    bounds = {} if shape.mixed else {"resident": resident}
    shares = {"row_warps": cut.row_warps, "column_warps": _column_warps(shape)}
    return Skeleton(
        "attention/mma.cc.j2",
        tile_rows=16 * cut.row_warps,
        wanted_units=resident * target.processors,
        shortest_split=128,
        balanced=not shape.mixed,
        team=32 * cut.warps,
        scratch=cut.scratch,
        constants=tuple((shares | cut.ring._asdict() | bounds).items()),
    )
