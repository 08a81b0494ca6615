"""What the GPU's products share. Every form is in the plan, and the count of rows picks one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

from kernmill.templates.gemm.product import Product
from kernmill.templates.kernel import Launch, team_for
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, at_most, round_up

STEP = 64  # Columns of K in a block of the weight's layout.
_LONGEST_EXACT_K = 1 << 16  # For a whole row's products of bytes, summed in 32 bits.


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


class Form(NamedTuple):
    """A product at some counts of rows."""

    product: Product
    range: Range

    @property
    def experts(self) -> int:
        return self.product.weight.shape[0] if self.product.groups else 1

    @property
    def when(self) -> Size:
        return self.range.holds(self.product.out.rows, self.experts)

    @property
    def tokens(self) -> int:
        """Of a typical call."""
        groups = self.product.groups
        return max(1, self.range.typical * self.experts // (groups.choices if groups else 1))

    @property
    def sizes(self) -> str:
        return f"{self.range}{' an expert' if self.product.groups else ''}"

    def problem(self, kernel: str) -> str:
        return f"{kernel}: {self.product}, {self.sizes}"


def forms(product: Product, ranges: Sequence[Range]) -> Iterator[Form]:
    return (form for each in ranges if (form := Form(product, each)).when != 0)


def has_one_scale(weight: View | Packed, act_quant: str | None) -> TypeGuard[Packed]:
    """Whether both operands are quantized with one scale a row, so that all of K is one sum."""
    whole = isinstance(weight, Packed) and weight.type.groups == 1
    return bool(act_quant) and whole and weight.shape[-1] <= _LONGEST_EXACT_K


class Activations(NamedTuple):
    """x as a product reads it."""

    preparation: tuple[Launch, ...]
    args: dict[str, Any]
    constants: dict[str, Any]


def activations(product: Product) -> Activations:
    span = product.span(STEP, longest=STEP)
    constants = product.constants(span) | {"element": product.x.dtype, "one_scale": False}
    if has_one_scale(product.weight, product.act_quant):
        launch, args = gather(product, when=1)
        return Activations((launch,), args, constants | {"one_scale": True, "fanout": 0})
    if product.act_quant:
        launch, args = product.prepare(STEP, span)
        return Activations((launch,), args, constants)
    return Activations((), {"x": product.x}, constants)


def gather(product: Product, when: Size) -> tuple[Launch, dict[str, Any]]:
    """Copy or quantize x to aligned rows, in the order of the tiles. Also gives the operands."""
    rows, padded, groups = product.out.rows, round_up(product.k, STEP), product.groups
    dtype = product.quantized_dtype if product.act_quant else product.x.dtype
    values = temporary(dtype, rows * when, padded)
    terms = temporary("f32", rows, 2) if product.act_quant else None
    fanout = groups.fanout if groups else 0
    order = groups.order if groups and fanout else None
    launch = Launch(
        "gemm/gather.cc.j2",
        units=rows,
        args={"x": product.x, "order": order, "values": values, "terms": terms},
        writes=("values", "terms"),
        constants={"k": product.k, "padded": padded, "fanout": fanout, "mode": product.act_quant},
        team=team_for(padded // 4),
        when=when,
    )
    return launch, {"x": values, "terms": terms}
