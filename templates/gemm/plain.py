"""Launches the portable kernel, which takes any dtype and group size on any target."""

from collections.abc import Iterator
from typing import Any

from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.tiling import Tiling
from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch, team_for
from kernmill.templates.operands import Packed, dense_strides, temporary
from kernmill.templates.symbolic import ceil_div, round_up

_TILE_ROWS = 4


def position(tiling: Tiling) -> str:
    """Where in its block the entry of `row` and `column` lies, in C++."""
    sizes = tiling.n + tiling.k
    digits = [f"row / {step}" for step in dense_strides(tiling.n)]
    digits += [f"column / {step}" for step in dense_strides(tiling.k)]
    places = zip(tiling.order, dense_strides([sizes[digit] for digit in tiling.order]), strict=True)
    return " + ".join(f"{digits[digit]} % {sizes[digit]} * {place}" for digit, place in places)


def _quantize(product: Product, span: int) -> tuple[Launch, dict[str, Any]]:
    """Quantize x, padded to whole spans. Also gives the new operands."""
    rows, padded = product.x.rows, round_up(product.k, span)
    # The extra columns keep rows out of each other's cache sets.
    values = temporary(product.quantized_dtype, rows, round_up(padded, 64) + 64)
    terms = temporary("f32", rows, padded // span, 2)
    constants = {"n": 0, "fanout": 0, "scatters": False, "padded": padded}
    launch = Launch(
        "gemm/prepare.cc.j2",
        units=rows,
        args={"x": product.x, "values": values, "terms": terms, **product.quantizer_args()},
        writes=("values", "terms"),
        constants=product.constants(span) | constants,
        work=product.k,
        team=team_for(8 * padded // span),
        scratch=round_up(4 * padded // span, 16),  # Loads may widen.
    )
    return launch, {"x": values, "terms": terms}


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    weight = product.weight
    span = product.act_group
    constants = {**product.constants(span), "tile_rows": _TILE_ROWS}
    if isinstance(weight, Packed):
        parts = [p for p in weight.type.parts.values() if not p.name.startswith("row_")]
        tilings = [layouts.tiling(weight.type, weight.layout, part.name) for part in parts]
        constants["parts"] = tuple(
            (part, tiling.depth, position(tiling))
            for part, tiling in zip(parts, tilings, strict=True)
        )
    activations: dict[str, Any] = {"x": product.x}
    if product.act_quant:
        preparation, activations = _quantize(product, span)
        yield preparation
    yield Launch(
        "gemm/plain.cc.j2",
        units=product.tiles(_TILE_ROWS) * ceil_div(product.n, 8),
        args=activations | product.args(),
        writes=("out",),
        constants=constants,
        work=64 * product.k,
    )


METHOD = Method(_launches, lambda rows, experts: _TILE_ROWS, lambda product, target: ())
