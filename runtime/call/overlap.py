"""Refuses calls in which a tensor that is written shares memory with another."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime.artifact.manifest import TensorParameter
from kernmill.runtime.call import arrays
from kernmill.runtime.call.arrays import Facts
from kernmill.runtime.dtypes import DTYPES

_MEMORY = 64  # Answers that each kind of memo keeps.


class Operand(NamedTuple):
    parameter: TensorParameter
    facts: Facts


def overlaps_itself(facts: Facts) -> bool:
    reach = 0
    for stride, size in sorted(zip(map(abs, facts.strides), facts.shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in facts.shape
        reach += stride * (size - 1)
    return False


def _reach(facts: Facts) -> tuple[int, int]:
    """The bytes that an array lies among, from its address. Negative strides lead below that."""
    size = DTYPES[facts.dtype].size
    steps = [(n - 1) * stride * size for n, stride in zip(facts.shape, facts.strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + size


def _placement(facts: Facts) -> tuple[object, ...]:
    """An axis of one element may have any stride, and another at the next call."""
    strides = [stride for n, stride in zip(facts.shape, facts.strides, strict=True) if n > 1]
    return facts.dtype, facts.shape, strides


class OverlapGuard:
    """Checks the addresses of operands, none empty, whose shapes and strides stay the same."""

    def __init__(self, entry: str, operands: Sequence[Operand]) -> None:
        self._entry, self._operands = entry, operands
        self._lows, self._highs = zip(*(_reach(each.facts) for each in operands), strict=True)
        self.safe: set[tuple[int, ...]] = set()  # Addresses that need no second check.
        self._safe_pairs: set[tuple[int, int, int]] = set()

    def __call__(self, addresses: tuple[int, ...]) -> None:
        """A sweep, which compares each operand with those of its run of overlapping ranges."""
        lows, highs = [*map(add, addresses, self._lows)], self._highs
        run: list[int] = []
        reach = 0
        for i in sorted(range(len(lows)), key=lows.__getitem__):
            if lows[i] >= reach:
                run, reach = [i], addresses[i] + highs[i]
                continue
            run = [j for j in run if addresses[j] + highs[j] > lows[i]]
            for j in run:
                self._check_pair(j, i, addresses[i] - addresses[j])
            run.append(i)
            reach = max(reach, addresses[i] + highs[i])
        if len(self.safe) >= _MEMORY:
            self.safe.clear()
        self.safe.add(addresses)

    def _check_pair(self, i: int, j: int, distance: int) -> None:
        """Interleaved slices, such as q and k of one projection, are fine."""
        (a, a_facts), (b, b_facts) = self._operands[i], self._operands[j]
        if not (a.written or b.written) or (i, j, distance) in self._safe_pairs:
            return
        coincide = distance == 0 and _placement(a_facts) == _placement(b_facts)
        if not (coincide and (a.may_be == b.name or b.may_be == a.name)):
            base = 1 << 60  # The views are compared, never read.
            views = arrays.view_of(base, a_facts), arrays.view_of(base + distance, b_facts)
            if np.shares_memory(*views):
                written, other = (a, b) if a.written else (b, a)
                raise ArgumentError(
                    f"{self._entry}: {written.name}: expected memory of its own, since it is"
                    f" written, got memory that overlaps {other.name}"
                )
        if len(self._safe_pairs) >= _MEMORY * len(self._operands):
            self._safe_pairs.clear()
        self._safe_pairs.add((i, j, distance))
