"""Refuses calls in which a tensor that is written shares memory with another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime import arrays
from kernmill.runtime.arrays import Facts
from kernmill.runtime.manifest import TensorParameter

_MEMORY = 64  # Answers that each kind of memo keeps.


class Operand(NamedTuple):
    parameter: TensorParameter
    facts: Facts
    position: int  # Of its address among a call's inputs.


def overlaps_itself(facts: Facts) -> bool:
    reach = 0
    for stride, size in sorted(zip(map(abs, facts.strides), facts.shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in facts.shape
        reach += stride * (size - 1)
    return False


class OverlapGuard:
    """Checks the addresses of operands whose shapes and strides stay the same."""

    def __init__(self, entry: str, operands: Sequence[Operand]) -> None:
        self._entry = entry
        self._operands = [o for o in operands if 0 not in o.facts.shape]
        self._extents = [arrays.extent(o.facts) for o in self._operands]
        self._positions = [o.position for o in self._operands]
        self._safe_addresses: set[tuple[int, ...]] = set()
        self._safe_pairs: set[tuple[int, int, int]] = set()

    def __call__(self, inputs: Sequence[int]) -> None:
        addresses = tuple([inputs[position] for position in self._positions])
        if addresses in self._safe_addresses:
            return
        reaching: list[int] = []
        for i in sorted(range(len(addresses)), key=addresses.__getitem__):
            reaching = [j for j in reaching if addresses[j] + self._extents[j] > addresses[i]]
            for j in reaching:
                self._check_pair(j, i, addresses[i] - addresses[j])
            reaching.append(i)
        if len(self._safe_addresses) >= _MEMORY:
            self._safe_addresses.clear()
        self._safe_addresses.add(addresses)

    def _check_pair(self, i: int, j: int, distance: int) -> None:
        """Interleaved slices, such as q and k of one projection, are fine."""
        (a, a_facts, _), (b, b_facts, _) = self._operands[i], self._operands[j]
        if not (a.written or b.written) or (i, j, distance) in self._safe_pairs:
            return
        coincide = distance == 0 and a_facts[:3] == b_facts[:3]
        if not (coincide and (a.may_be == b.name or b.may_be == a.name)):
            base = arrays.ALIGNMENT  # The views are compared, never read.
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
