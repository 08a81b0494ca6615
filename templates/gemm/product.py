"""What all matrix products share: their operands, and the preparation of their activations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.kernel import Launch, team_for
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, ceil_div, round_up


class Groups(NamedTuple):
    """Rows sorted by expert: see moe/sort.cc.j2."""

    order: View
    tiles: View
    choices: int  # Of an expert, by each token.
    first: bool  # Tokens to sorted rows. Otherwise from sorted rows to a row for each choice.

    @property
    def fanout(self) -> int:
        """Sorted row i is made from row order[i] // fanout of x, or with 0, from row i."""
        return self.choices if self.first else 0


@dataclass(frozen=True)
class Product:
    x: View
    weight: View | Packed
    bias: View | None
    out: View
    act_quant: str | None
    groups: Groups | None = None

    @property
    def n(self) -> int:
        return self.weight.shape[-2]

    @property
    def k(self) -> int:
        return self.weight.shape[-1]

    @property
    def bits(self) -> int:
        weight = self.weight
        return weight.type.bits if isinstance(weight, Packed) else 8 * DTYPES[weight.dtype].size

    @property
    def quantized_dtype(self) -> str:
        return "fp8" if self.act_quant == "fp8" else "i8"

    def __str__(self) -> str:
        """As the problems of tuning files name it."""
        mode = f" act_quant={self.act_quant}" if self.act_quant else ""
        return f"{self.x.dtype} by {self.weight.type}{mode}"

    def tiles(self, tile_rows: int) -> Size:
        return self.groups.tiles.shape[0] if self.groups else ceil_div(self.out.rows, tile_rows)

    def span(self, depth: int, longest: int) -> int:
        """The most columns, up to `longest`, that never cross a group or the padded row's end."""
        weight, group = self.weight, longest
        if isinstance(weight, Packed) and weight.type.groups > 1:
            group = weight.type.group_size
        return math.gcd(round_up(self.k, depth), group, longest)

    def args(self) -> dict[str, Any]:
        """For a kernel's `Args`, but for the activations."""
        weight, groups = self.weight, self.groups
        found = weight.parts if isinstance(weight, Packed) else {"weight": weight}
        if groups:
            found |= {"order": groups.order, "tiles": groups.tiles}
        return {**found, "bias": self.bias, "out": self.out, "rows": self.out.rows}

    def constants(self, span: int) -> dict[str, Any]:
        weight = self.weight.type if isinstance(self.weight, Packed) else None
        return {
            "n": self.n,
            "k": self.k,
            "format": weight.format if weight else "",
            "bits": weight.bits if weight else 0,
            "group": weight.group_size if weight else self.k,
            "span": span,
            "act_quant": self.act_quant,
            "fanout": self.groups.fanout if self.groups else 0,
            "scatters": bool(self.groups and not self.groups.first),
        }

    def prepare(self, depth: int, span: int) -> tuple[Launch, dict[str, Any]]:
        """Quantize x, padded to a multiple of `depth`. Also gives the new operands."""
        rows, padded = self.x.rows, round_up(self.k, depth)
        # The extra columns keep rows out of each other's cache sets.
        values = temporary(self.quantized_dtype, rows, round_up(padded, 64) + 64)
        terms = temporary("f32", rows, padded // span, 2)
        launch = Launch(
            "gemm/prepare.cc.j2",
            units=rows,
            args={"x": self.x, "values": values, "terms": terms},
            writes=("values", "terms"),
            constants={
                **self.constants(span),
                "n": 0,
                "fanout": 0,
                "scatters": False,
                "padded": padded,
            },
            work=self.k,
            team=team_for(8 * padded // span),
            scratch=round_up(4 * padded // span, 16),  # Loads may widen.
        )
        return launch, {"x": values, "terms": terms}


class Method(NamedTuple):
    """One way of multiplying."""

    launches: Callable[[Product, Target], Iterable[Launch]]
    tile_rows: Callable[[Size, int], Size]  # For a grouped product of so many rows and experts.
