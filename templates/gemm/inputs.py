"""What happens to activations before any method of multiplying sees them."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Call, Launch, team_for
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import least

_BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
_SHARES = 16  # Units that share out the rows of an expert's tile.

_Step = Generator[Launch, None, Product]


def is_quantized(x: View) -> bool:
    return DTYPES[x.dtype].size == 1


def quantized_product(call: Call) -> Product:
    x, zero = call["x"], call["x_zero"]
    mode = "fp8" if x.dtype == "fp8" else "int8"
    given = call["x_scale"].drop_axes(2, 3), zero and zero.drop_axes(1, 2)
    return Product(x, call["weight"], call["bias"], call["out"], mode, None, *given)


def arranged(method: Method) -> Method:
    """A method that also takes permuted weights, block floats and a weight's own scheme."""

    def launches(product: Product, target: Target) -> Iterator[Launch]:
        if isinstance(weight := product.weight, Packed) and not is_quantized(product.x):
            product = yield from _arrange(product, weight, target)
            if product.act_quant and weight.type.inputs and not product.x_scale:
                product = yield from _find_scales(product, weight)
        yield from method.launches(product, target)

    return method._replace(launches=launches)


def _arrange(product: Product, weight: Packed, target: Target) -> _Step:
    """Permute x, round it to block floats, and give each row its expert's static scale."""
    mode, groups, parts = product.act_quant, product.groups, weight.parts
    rounds = mode if mode in _BLOCKS else None
    static = {name: parts.get(name) if mode else None for name in ("input_scale", "input_zero")}
    scale, zero = (None, None) if rounds else static.values()
    if not (weight.type.permuted or rounds or (groups and scale)):
        rows = [product.x.rows]
        return replace(
            product,
            x_scale=product.x_scale or (scale and scale.insert_axes(0, rows)),
            x_zero=product.x_zero or (zero and zero.broadcast_to(rows)),
        )
    count = product.out.rows
    # No CPU multiplies a quantized weight by 16-bit numbers.
    values = temporary("f32" if target.device == "cpu" else product.x.dtype, count, product.k)
    given = {
        "x_scale": scale and temporary("f32", count, 1),
        "x_zero": zero and temporary("i32", count),
    }
    args: dict[str, Any] = {"x": product.x, "permutation": parts.get("permutation"), **static}
    yield Launch(
        "gemm/arrange.cc.j2",
        units=product.tiles(1) * (_SHARES if groups else 1),
        args=args | given | {"values": values} | (_sorted(product) if groups else {}),
        writes=("values", *given),
        constants={
            "k": product.k,
            "rounds": rounds,
            "block": _BLOCKS.get(rounds or "", 8),
            "format": "fp8" if rounds else "",
            "fanout": groups.fanout if groups else 0,
            "shares": _SHARES,
        },
        work=4 * product.k,
        team=team_for(product.k),
    )
    return replace(
        product,
        x=values,
        act_quant=None if rounds else mode,
        groups=groups and groups._replace(gathered=True),
        x_scale=given["x_scale"],
        x_zero=given["x_zero"],
    )


def _sorted(product: Product) -> dict[str, Any]:
    return {name: view for name, view in product.args().items() if name in ("order", "tiles")}


def _find_scales(product: Product, weight: Packed) -> _Step:
    """The scale and zero point of each row, or one for all."""
    rows, groups, kind = product.x.rows, product.groups, weight.type
    per_tensor = "tensor" in (kind.inputs or "")
    count = 1 if per_tensor else rows
    scale = temporary("f32", count, 1)
    zero = temporary("i32", count) if kind.asymmetric_inputs else None
    found = {"x_scale": scale, "x_zero": zero}
    constants = {"k": product.k, "act_quant": product.act_quant}
    order = groups.order if groups and not groups.fanout else None  # It marks the unused rows.
    ranges = temporary("f32", rows, 2) if per_tensor else None
    yield Launch(
        "gemm/range.cc.j2",
        units=rows,
        args={"x": product.x, "order": order} | ({"ranges": ranges} if ranges else found),
        writes=("ranges", *found),
        constants=constants,
        work=product.k,
        team=team_for(product.k),
    )
    if ranges:
        args = {"ranges": ranges, **found}
        yield Launch("gemm/range.cc.j2", least(rows, 1), args, (*found,), constants, team=256)
        scale = scale.broadcast_to([rows, 1])
        zero = zero and zero.broadcast_to([rows])
    return replace(product, x_scale=scale, x_zero=zero)
