"""The forms of the GPU's products. All are in the plan, and the counts of rows and SMs pick one."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from kernmill.targets import Target
from kernmill.templates.gemm.product import Product
from kernmill.templates.kernel import SMS, Launch
from kernmill.templates.operands import View
from kernmill.templates.symbolic import Size, at_most, ceil_div

T = TypeVar("T", bound=Hashable)


class Range(NamedTuple):
    """More than `low` rows and at most `high`. A grouped product counts the mean for an expert."""

    low: int
    high: int | None
    tile_rows: int = 0  # 0 leaves it to the form. The products of a sort must all agree on it.

    def holds(self, rows: Size, experts: int = 1) -> Size:
        within = 1 if self.high is None else at_most(rows, self.high * experts)
        return within - at_most(rows, self.low * experts)

    @property
    def typical(self) -> int:
        return self.high or 2 * self.low

    def __str__(self) -> str:
        return f"{self.low + 1} to {self.high} rows" if self.high else f"over {self.low} rows"


def tile_rows(ranges: Sequence[Range], rows: Size, experts: int) -> Size:
    """For the sort. It is the first range's without rows, too."""
    least = ranges[0].tile_rows
    return least + sum((r.tile_rows - least) * r.holds(rows, experts) for r in ranges)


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


class Form(NamedTuple):
    """A product at some counts of rows, on some cards."""

    product: Product
    range: Range
    cards: tuple[Card, ...] = (Card(0, 1),)

    @property
    def experts(self) -> int:
        return self.product.weight.shape[0] if self.product.groups else 1

    @property
    def _on_its_cards(self) -> Size:
        return sum(card.when for card in self.cards)

    @property
    def when(self) -> Size:
        return self.range.holds(self.product.out.rows, self.experts) * self._on_its_cards

    @property
    def tokens(self) -> int:
        """Of a typical call."""
        groups = self.product.groups
        return max(1, self.range.typical * self.experts // (groups.choices if groups else 1))

    @property
    def sizes(self) -> str:
        rows = f"{self.range}{' an expert' if self.product.groups else ''}"
        counts = " or ".join(str(card.sms) for card in self.cards)
        return rows if self._on_its_cards == 1 else f"{rows} on {counts} SMs"

    def problem(self, kernel: str) -> str:
        return f"{kernel}: {self.product}, {self.sizes}"


def forms(product: Product, ranges: Sequence[Range]) -> Iterator[Form]:
    return (form for each in ranges if (form := Form(product, each)).when != 0)


def sum_parts(
    product: Product, parts: View, when: Size, splits: int = 0, bias: View | None = None
) -> Launch:
    """Finish a product whose K was split. Without `splits`, their count is found at run time."""
    return Launch(
        "gemm/sum_parts.cc.j2",
        units=product.out.rows * ceil_div(product.n, 8 * 128),
        args={"parts": parts, "bias": bias, "out": product.out},
        writes=("out",),
        constants={"n": product.n, "splits": splits},
        team=128,
        brief=True,
        when=when,
    )
