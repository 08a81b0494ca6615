"""Launches the portable kernel, which takes any dtype and group size on any target."""

from collections.abc import Iterator
from typing import Any

from kernmill.runtime import layouts
from kernmill.runtime.tiling import Tiling
from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Launch
from kernmill.templates.operands import Packed, dense_strides
from kernmill.templates.symbolic import ceil_div

_TILE_ROWS = 4


def _position(tiling: Tiling) -> str:
    """Where in its block the entry of `row` and `column` lies, in C++."""
    sizes = tiling.n + tiling.k
    digits = [f"row / {step}" for step in dense_strides(tiling.n)]
    digits += [f"column / {step}" for step in dense_strides(tiling.k)]
    places = zip(tiling.order, dense_strides([sizes[digit] for digit in tiling.order]), strict=True)
    return " + ".join(f"{digits[digit]} % {sizes[digit]} * {place}" for digit, place in places)


def _launches(product: Product, target: Target) -> Iterator[Launch]:
    weight = product.weight
    span = product.act_group
    constants = {**product.constants(span), "tile_rows": _TILE_ROWS}
    if isinstance(weight, Packed):
        parts = [p for p in weight.type.parts.values() if not p.name.startswith("row_")]
        tilings = [layouts.tiling(weight.type, weight.layout, part.name) for part in parts]
        constants["parts"] = tuple(
            (part, tiling.depth, _position(tiling))
            for part, tiling in zip(parts, tilings, strict=True)
        )
    activations: dict[str, Any] = {"x": product.x}
    if product.act_quant:
        preparation, activations = product.prepare(span, span)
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
