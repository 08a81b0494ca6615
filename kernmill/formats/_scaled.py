"""Weights with a byte or more for each number: int8, fp8, and 2:4."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.formats._raw import Raw, check_flags, group_of
from kernmill.runtime.dtypes import FLOATS, short_name
from kernmill.runtime.weight import Weight
from kernmill.runtime.weights.formats import FORMATS

SPARSE_DTYPES = ("f16", "bf16", "i8", "fp8")


def from_int8(
    weight: Any,
    weight_scale: Any,
    *,
    weight_zero_point: Any = None,
    bits: int = 8,
    group: int | None = None,
    input_scale: Any = None,
    input_zero_point: Any = None,
    input_symmetric: bool = True,
    input_per_tensor: bool = False,
    input_per_token: bool = False,
) -> Weight:
    """int8 [N, K], with one scale, one for each row, or [N, groups]. Zero points are int8, alike.

    If all those integers fit fewer `bits`, the weight keeps only so many.
    The `input_*` say how `act_quant="int8"` treats x: with this static scale and zero point, or
    with ones that it finds, for each token and group, for each token or for the whole tensor.
    """
    raw = Raw("weight", weight, "i8")
    if f"int{bits}" not in FORMATS:
        raise ArgumentError(f"bits: expected one of 2, 3, 4, 5, 6, 8, got {bits!r}")
    scales = raw.per_row("weight_scale", weight_scale, FLOATS)
    count, per_group = scales.shape[2], {"scales": scales}
    if weight_zero_point is not None:
        zeros = raw.per_row("weight_zero_point", weight_zero_point, ("i8",), count)
        per_group["zeros"] = _narrowed("weight_zero_point", zeros, bits)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = {name: array[expert, rows] for name, array in per_group.items()}
        return found | {"codes": _narrowed("weight", raw.first[expert, rows], bits)}

    options = input_scale, input_zero_point, input_symmetric, input_per_tensor, input_per_token
    scheme, extras = input_scheme(raw, *options)
    kind = raw.type(
        f"int{bits}",
        raw.rows,
        raw.columns,
        group=group_of("weight_scale", raw.columns, count, group),
        symmetric=weight_zero_point is None,
        scale=short_name(scales.dtype),
        inputs=scheme,
    )
    return raw.weight(kind, source, **extras)


def from_fp8(
    weight: Any,
    weight_scale: Any,
    *,
    block: Sequence[int] | None = None,
    input_scale: Any = None,
    input_per_tensor: bool = False,
    input_per_token: bool = False,
    input_power_of_two: bool = False,
) -> Weight:
    """e4m3 [N, K], with one scale, one for each row, or one for each `block` of (rows, columns).

    Blocks at the edges may be partial. The `input_*` are as for `from_int8`. With
    `input_power_of_two`, each token's and block's scale is rounded up to one.
    """
    raw = Raw("weight", weight, "fp8")
    n, k = raw.rows, raw.columns
    if block is None:
        height, width, scales = 1, k, raw.per_row("weight_scale", weight_scale, FLOATS, 1)
    elif isinstance(block, Sequence) and [type(s) is int and s > 0 for s in block] == [True] * 2:
        height, width = block
        scales = raw.array("weight_scale", weight_scale, FLOATS, -(-n // height), -(-k // width))
    else:
        raise ArgumentError(f"block: expected two positive sizes, got {block!r}")

    def source(expert: int, rows: slice) -> dict[str, Any]:
        own = scales[expert, np.arange(rows.start, rows.stop) // height]
        return {"codes": raw.first[expert, rows].view(np.uint8), "scales": own}

    scheme, extras = input_scheme(raw, input_scale, None, True, input_per_tensor, input_per_token)
    check_flags(input_power_of_two=input_power_of_two)
    if input_power_of_two:
        if scheme:
            raise ArgumentError("input_power_of_two: expected no other input_* option with it")
        scheme = "power_of_two"
    fields = {"group": width if width < k else None, "scale": short_name(scales.dtype)}
    return raw.weight(raw.type("fp8", n, k, inputs=scheme, **fields), source, **extras)


def _kept_positions(mask: int) -> int:
    """Two columns of four that include those of `mask`, as first | second << 2."""
    first, second = sorted(sorted(range(4), key=lambda column: not mask >> column & 1)[:2])
    return first | second << 2


_POSITIONS = np.array([_kept_positions(mask) for mask in range(16)], np.uint8)


def from_sparse(weight: Any, weight_scale: Any = None, **inputs: Any) -> Weight:
    """Compress [N, K] of f16, bf16, int8 or e4m3, of which every four in a row have two zeros.

    There may be one scale, or one for each row. The other options are `from_int8`'s `input_*`.
    """
    raw = Raw("weight", weight, *SPARSE_DTYPES)
    return sparse_weight(raw, raw.columns, lambda *slab: raw.first[slab], weight_scale, **inputs)


def sparse_weight(
    raw: Raw, k: int, dense: Callable[[int, slice], Any], weight_scale: Any = None, **inputs: Any
) -> Weight:
    """`dense` gives some of an expert's rows, with their zeros."""
    scales = raw.per_row("weight_scale", 1.0 if weight_scale is None else weight_scale, FLOATS, 1)
    element = short_name(raw.first.dtype).replace("i8", "int8")

    def source(expert: int, rows: slice) -> dict[str, Any]:
        bits = dense(expert, rows).view(f"u{raw.first.itemsize}")
        fours = np.pad(bits, ((0, 0), (0, -k % 4))).reshape(len(bits), -1, 4)
        used = (fours if element == "int8" else fours << 1) != 0  # The sign alone is still zero.
        masks = np.packbits(used, axis=-1, bitorder="little")[..., 0]
        if len(crowded := np.argwhere(np.bitwise_count(masks) > 2)):
            row, four = crowded[0]
            raise ArgumentError(
                "weight: expected at most two numbers other than zero in every four columns, got"
                f" {used[row, four].sum()} in row {rows.start + row}, from column {4 * four}"
            )
        positions = _POSITIONS[masks]
        kept = np.take_along_axis(fours, np.stack((positions & 3, positions >> 2), -1), -1)
        codes = (_unsigned(kept) if element == "int8" else kept).reshape(len(bits), -1)
        return {"codes": codes, "positions": positions, "scales": scales[expert, rows]}

    scheme, extras = input_scheme(raw, **inputs)
    kind = raw.type(element, raw.rows, k, scale="f32", sparse=True, inputs=scheme)
    return raw.weight(kind, source, **extras)


def input_scheme(
    raw: Raw,
    input_scale: Any = None,
    input_zero_point: Any = None,
    input_symmetric: bool = True,
    input_per_tensor: bool = False,
    input_per_token: bool = False,
) -> tuple[str | None, dict[str, Any]]:
    """A `WeightType`'s `inputs`, and the buffers that it calls for."""
    check_flags(input_symmetric=input_symmetric, input_per_tensor=input_per_tensor)
    check_flags(input_per_token=input_per_token)
    if input_per_token and (input_per_tensor or input_scale is not None):
        raise ArgumentError("input_per_token: expected no input_per_tensor or input_scale with it")
    if input_scale is None:
        if input_zero_point is not None:
            raise ArgumentError("input_zero_point: expected None, since there is no input_scale")
        words = ["tensor"] * input_per_tensor + ["asymmetric"] * (not input_symmetric)
        return "_".join(words) or ("token" if input_per_token else None), {}
    extras = {"input_scale": raw.positive("input_scale", input_scale)}
    if input_zero_point is None:
        if not input_symmetric:
            raise ArgumentError("input_zero_point: expected one for a static, asymmetric input")
        return "static", extras
    zeros = raw.each("input_zero_point", input_zero_point, ("i8", "i32", "i64"))
    if (zeros != zeros.astype(np.int32)).any():
        raise ArgumentError(f"input_zero_point: expected integers that fit i32, got {zeros}")
    return "static_asymmetric", extras | {"input_zero": zeros}


def _narrowed(name: str, integers: Any, bits: int) -> Any:
    codes = integers.view(np.uint8) + np.uint8(1 << bits - 1)
    if int(codes.max()) >> bits:
        raise ArgumentError(f"{name}: expected integers that fit {bits} bits")
    return codes


def _unsigned(codes: Any) -> Any:
    return codes.view(np.uint8) ^ 0x80
