"""The M buckets of a GPU's GEMM. All are in the plan, and the counts of rows and SMs pick one."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from kernmill.targets import Target
from kernmill.templates.gemm.problem import Problem, Stack
from kernmill.templates.kernel import SMS
from kernmill.templates.symbolic import Size, at_most

T = TypeVar("T", bound=Hashable)


class MRange(NamedTuple):
    """More than `low` rows and at most `high`. A grouped GEMM counts the mean for an expert."""

    low: int
    high: int | None
    block_m: int = 0  # 0 leaves it to the bucket. The GEMMs of a sort must all agree on it.

    def holds(self, rows: Size, experts: int = 1) -> Size:
        within = 1 if self.high is None else at_most(rows, self.high * experts)
        return within - at_most(rows, self.low * experts)

    @property
    def typical(self) -> int:
        return self.high or 2 * self.low

    def __str__(self) -> str:
        return f"{self.low + 1} to {self.high} rows" if self.high else f"over {self.low} rows"


def up_to(rows: int, ranges: Sequence[MRange]) -> tuple[MRange, ...]:
    return tuple(r._replace(high=min(r.high or rows, rows)) for r in ranges if r.low < rows)


def above(rows: int, ranges: Sequence[MRange]) -> tuple[MRange, ...]:
    return tuple(r._replace(low=max(r.low, rows)) for r in ranges if not r.high or r.high > rows)


def block_m(ranges: Sequence[MRange], rows: Size, stack: Stack) -> Size:
    """For the sort. It is the first range's without rows, too."""
    least = ranges[0].block_m
    return least + sum((r.block_m - least) * r.holds(rows, stack.experts) for r in ranges)


class Card(NamedTuple):
    """A size in which a chip is sold. Tiles that make one wave on it may make two on the next."""

    sms: int
    when: Size  # Whether it is the largest that a call's SMs amount to, or else the smallest.


def cards(target: Target) -> list[Card]:
    counts = target.processors, *target.smaller_cards
    reached = itertools.pairwise([0, *(at_most(count, SMS) for count in counts[:-1]), 1])
    return [Card(n, own - larger) for n, (larger, own) in zip(counts, reached, strict=True)]


def by_choice(choices: Iterable[tuple[T, Card]]) -> dict[T, tuple[Card, ...]]:
    """Cards that choose alike share a launch."""
    found: dict[T, tuple[Card, ...]] = {}
    for choice, card in choices:
        found[choice] = *found.get(choice, ()), card
    return found


class Bucket(NamedTuple):
    """A GEMM problem in a range of M, on some cards."""

    problem: Problem
    range: MRange
    cards: tuple[Card, ...] = (Card(0, 1),)

    @property
    def experts(self) -> int:
        return self.problem.groups.stack.experts if self.problem.groups else 1

    @property
    def _on_its_cards(self) -> Size:
        return sum(card.when for card in self.cards)

    @property
    def when(self) -> Size:
        return self.range.holds(self.problem.out.rows, self.experts) * self._on_its_cards

    @property
    def tokens(self) -> int:
        """Of a typical call."""
        groups = self.problem.groups
        return max(1, self.range.typical * self.experts // (groups.choices if groups else 1))

    @property
    def sizes(self) -> str:
        rows = f"{self.range}{' an expert' if self.problem.groups else ''}"
        counts = " or ".join(str(card.sms) for card in self.cards)
        return rows if self._on_its_cards == 1 else f"{rows} on {counts} SMs"

    def tuning_key(self, kernel: str) -> str:
        return f"{kernel}: {self.problem}, {self.sizes}"


def buckets(problem: Problem, ranges: Sequence[MRange]) -> Iterator[Bucket]:
    return (bucket for each in ranges if (bucket := Bucket(problem, each)).when != 0)
