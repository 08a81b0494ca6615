"""How the GPU's tuned products take the weight and the activations."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kernmill.runtime.weights.mma16 import PER_BLOCK
from kernmill.runtime.weights.tiling import PANEL
from kernmill.targets import Target
from kernmill.templates.gemm.inputs import is_quantized
from kernmill.templates.gemm.product import Product
from kernmill.templates.kernel import Launch, team_for, tensor_core_dtype
from kernmill.templates.operands import Packed, View, temporary
from kernmill.templates.symbolic import Size, ceil_div, round_up

STEP = 64  # Columns of K in a block of the weight's layout.
_LONGEST_EXACT_K = 1 << 16  # For a whole row's products of bytes, summed in 32 bits.


def unmet(product: Product, target: Target) -> Iterator[str]:
    yield from tensor_core_dtype(float_view(product))
    if not isinstance(product.weight, Packed):
        return
    weight, dtype = product.weight.type, float_view(product).dtype
    if weight.groups > 1 and weight.group_size % 16:
        yield f"needs a group size that is a multiple of 16, not {weight.group_size}"
    if weight.bits == 16 and weight.element != dtype:
        yield f"needs {weight.element} activations for such a weight, not {dtype}"


def float_view(product: Product) -> View:
    """The operand that sets the type in which floats are multiplied."""
    return product.out if is_quantized(product.x) else product.x


def is_sparse(product: Product) -> bool:
    return isinstance(product.weight, Packed) and product.weight.type.sparse


def byte_mode(product: Product) -> str | None:
    """`act_quant`, if the tensor cores multiply the codes of both operands as they lie.

    Otherwise quantized activations go on as the 16-bit values that their codes stand for.
    """
    if not isinstance(product.weight, Packed) or product.bits != 8:
        return None
    weight = product.weight.type
    if product.act_quant == "fp8":
        return "fp8" if weight.groups == 1 or weight.group_size % (2 * STEP) == 0 else None
    return product.act_quant if weight.groups == 1 and product.k <= _LONGEST_EXACT_K else None


def has_blocks(product: Product) -> bool:
    """Whether bytes are multiplied, and their sums scaled after every 128 columns."""
    return bool(byte_mode(product)) and not _is_row_scaled(product)


class Array(NamedTuple):
    """One of a weight's, as a panel needs it for a block."""

    name: str
    bytes: int
    columns: int  # That an entry stands for.
    in_block: int  # The most entries of a row.
    is_paired: bool  # An entry has four bits for each of two groups.


def per_block(product: Product) -> tuple[Array, ...]:
    return tuple(array for array in _arrays(product) if array.name in PER_BLOCK)


def per_group(product: Product) -> tuple[Array, ...]:
    """Those that are not left to the end."""
    left_out = {*PER_BLOCK, "row_scales", "row_sums"}
    left_out |= {"scales"} if _is_row_scaled(product) else set()
    left_out |= {"zeros"} if byte_mode(product) else set()
    return tuple(array for array in _arrays(product) if array.name not in left_out)


def _arrays(product: Product) -> Iterator[Array]:
    for part in product.weight.type.parts.values() if isinstance(product.weight, Packed) else ():
        is_paired = part.name not in PER_BLOCK and part.bits == 4
        bits, step = part.bits << is_paired, part.step << is_paired
        is_whole = part.name not in PER_BLOCK and step >= product.k
        entries = 1 if is_whole or step % STEP == 0 else max(2, ceil_div(STEP, step))
        yield Array(part.name, PANEL * entries * bits // 8, step, entries, is_paired)


def _is_row_scaled(product: Product) -> bool:
    weight = product.weight
    return isinstance(weight, Packed) and weight.type.groups == 1 and not _has_supers(weight)


def _has_supers(weight: View | Packed) -> bool:
    return isinstance(weight, Packed) and "super_scales" in weight.parts


class Activations(NamedTuple):
    """x as a product reads it."""

    preparation: tuple[Launch, ...]
    args: dict[str, Any]
    constants: dict[str, Any]


def activations(product: Product, target: Target) -> Activations:
    span = product.span(STEP, longest=STEP)
    # Without tensor cores for fp8, both operands' codes go on as 16-bit numbers, which is exact.
    widens = byte_mode(product) == "fp8" and "fp8_mma" not in target.instructions
    constants = product.constants(span) | {
        "element": float_view(product).dtype,
        "act_quant": None if widens else byte_mode(product),
        "is_gathered": bool(product.act_quant),
        "per_block": per_block(product),
        "per_group": per_group(product),
        "row_scaled": _is_row_scaled(product),
        "is_fine": span < 32 or _has_supers(product.weight),
    }
    if is_sparse(product) and byte_mode(product):
        constants["zero"] = 0  # The codes are made signed.
    if not product.act_quant:
        return Activations((), {"x": product.x}, constants)
    launch, args = gather(product, when=1, widens=widens)
    return Activations((launch,), args, constants)


def gather(product: Product, when: Size, widens: bool = False) -> tuple[Launch, dict[str, Any]]:
    """Copy or quantize x to aligned rows, in the order of the tiles. Also gives the operands."""
    rows, padded, groups = product.out.rows, round_up(product.k, STEP), product.groups
    known = product.constants(STEP)
    names = "k", "fanout", "act_quant", "act_group", "power_of_two"
    constants = {name: known[name] for name in names}
    in_bytes = byte_mode(product) and not widens
    dtype = product.quantized_dtype if in_bytes else float_view(product).dtype
    values, scales = temporary(dtype, rows * when, padded), {}
    if has_blocks(product):
        scales["act_scales"] = temporary("f32", ceil_div(product.k, 2 * STEP), round_up(rows, 4))
    elif byte_mode(product):
        scales["terms"] = temporary("f32", rows, 2)
    order = groups.order if groups and groups.fanout else None
    launch = Launch(
        "gemm/gather.cc.j2",
        units=rows,
        args={"x": product.x, "order": order, "values": values} | scales | product.quantizer_args(),
        writes=("values", *scales),
        constants=constants | {"padded": padded},
        team=team_for(padded // 4),
        scratch=padded // 2 if product.act_quant and known["act_group"] < product.k else 0,
        when=when,
    )
    return launch, {"x": values, **scales}
