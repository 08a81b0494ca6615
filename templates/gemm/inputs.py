"""What happens to activations before any method of multiplying sees them."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

from kernmill.runtime.dtypes import DTYPES
from kernmill.targets import Target
from kernmill.templates.gemm.product import Method, Product
from kernmill.templates.kernel import Call, Launch, team_for
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, least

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
        is_ready = product.x_scale or method.arranges(product, target)
        if isinstance(weight := product.weight, Packed) and not is_ready:
            if _needs_arranging(product, weight):
                product = yield from _arrange(product, weight, target)
            if product.act_quant and weight.type.ungrouped_inputs and not product.x_scale:
                if weight.type.static_inputs:
                    product = _with_static_scales(product, weight)
                else:
                    product = yield from _find_scales(product, weight)
        yield from method.launches(product, target)

    return method._replace(launches=launches)


def _needs_arranging(product: Product, weight: Packed) -> bool:
    by_expert = product.groups and product.act_quant and weight.type.static_inputs
    return bool(weight.type.permuted or product.act_quant in _BLOCKS or by_expert)


def as_floats(dtype: str, rows: Size, k: int, target: Target) -> View:
    """Room for activations. No CPU multiplies a quantized weight by 16-bit numbers."""
    return temporary("f32" if target.device == "cpu" else dtype, rows, k)


def _arrange(product: Product, weight: Packed, target: Target) -> _Step:
    mode, groups, rows = product.act_quant, product.groups, product.out.rows
    scale = zero = None
    if mode in ("nvfp4", "mxfp4") and target.device == "cpu":
        # Twice an e2m1 number is an integer, and a CPU multiplies those faster.
        mode, scale = "int8", temporary("f32", rows, weight.type.groups)
    elif mode in _BLOCKS:
        mode = None
    elif mode and weight.type.static_inputs:
        scale = temporary("f32", rows, 1)
        zero = temporary("i32", rows) if "input_zero" in weight.type.extras else None
    values = as_floats(product.x.dtype, rows, product.k, target)
    yield arranging(product, {"values": values, "x_scale": scale, "x_zero": zero})
    groups = groups and groups._replace(gathered=True)
    return replace(product, x=values, act_quant=mode, groups=groups, x_scale=scale, x_zero=zero)


def arranging(product: Product, written: Mapping[str, View | None]) -> Launch:
    """Permute x, round it to block floats, and give each row its expert's static scale."""
    weight, mode, groups = product.weight, product.act_quant, product.groups
    assert isinstance(weight, Packed)
    extras = {n: weight.parts[n] for n in weight.type.extras if mode or n == "permutation"}
    sort = {"order": groups.order, "tiles": groups.tiles} if groups else {}
    return Launch(
        "gemm/arrange.cc.j2",
        units=product.tiles(1) * (_SHARES if groups else 1),
        args={"x": product.x, **extras, **sort, **written},
        writes=tuple(written),
        constants={
            "k": product.k,
            "rounds": mode if mode in _BLOCKS else None,
            "block": _BLOCKS.get(mode or "", 8),
            "fanout": groups.fanout if groups else 0,
            "shares": _SHARES,
        },
        work=4 * product.k,
        team=team_for(product.k),
    )


def _with_static_scales(product: Product, weight: Packed) -> Product:
    rows, zero = product.x.rows, weight.parts.get("input_zero")
    scale = weight.parts["input_scale"].insert_axes(0, [rows])
    return replace(product, x_scale=scale, x_zero=zero and zero.broadcast_to([rows]))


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
