"""Integers in groups, packed into 32-bit words."""

import numbers
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError, UnsupportedError
from kernmill.formats._raw import Raw, check_flags, group_of, shape_of
from kernmill.formats._scaled import input_scheme
from kernmill.runtime.call import arrays
from kernmill.runtime.dtypes import FLOATS, short_name
from kernmill.runtime.weight import RowSource, Weight
from kernmill.runtime.weights.groups import Grouping
from kernmill.runtime.weights.layouts import split_bits

_WORDS = ("i32",)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's columns.


def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> Weight:
    """AWQ's GEMM form: int32 [K, N/8], int32 [groups, N/8] and [groups, N].

    `group` is needed only if the last group is partial.
    """
    raw = Raw("qweight", qweight, *_WORDS)
    k, n = raw.rows, 8 * raw.columns
    scales = raw.array("scales", scales, FLOATS, None, n)
    group = group_of("scales", k, scales.shape[1], group)
    zeros = raw.array("qzeros", qzeros, _WORDS, scales.shape[1], n // 8)

    def unpacked(words: Any, rows: slice) -> Any:
        nibbles = unpack(words[:, rows.start // 8 : rows.stop // 8], 4).reshape(len(words), -1, 8)
        return nibbles[..., _AWQ_ORDER].reshape(len(words), -1).T

    def source(expert: int, rows: slice) -> dict[str, Any]:
        codes, points = unpacked(raw.first[expert], rows), unpacked(zeros[expert], rows)
        return {"codes": codes, "zeros": points, "scales": scales[expert].T[rows]}

    kind = raw.type("int4", n, k, group=group, symmetric=False, scale=short_name(scales.dtype))
    return raw.weight(kind, source)


def from_gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    *,
    g_idx: Any = None,
    bits: int = 4,
    v2: bool = False,
    wrap: bool = False,
    group: int | None = None,
) -> Weight:
    """GPTQ: int32 [K * bits/32, N], int32 [groups, N * bits/32] and [groups, N].

    `g_idx` [K] has each column's group. Unless `v2`, a stored zero point is one too small, and with
    `wrap`, as GPTQModel writes them, one of 0 has wrapped around. `group` is needed only if the
    last group is partial and there is no `g_idx`.
    """
    _check_bits(bits, 2, 3, 4, 5, 6, 8)
    check_flags(v2=v2, wrap=wrap)
    raw = Raw("qweight", qweight, *_WORDS)
    if 32 * raw.rows % bits:
        raise ArgumentError(f"qweight: expected a multiple of {bits} rows, got {raw.rows}")
    k, n = 32 * raw.rows // bits, raw.columns
    scales = raw.array("scales", scales, FLOATS, None, n)
    words = raw.array("qzeros", qzeros, _WORDS, scales.shape[1], _words(n, bits))
    zeros = (_unwrapped if wrap and not v2 else unpack)(words, bits)[..., :n].swapaxes(1, 2)
    offset = int(not (v2 or wrap))
    symmetric = bool((zeros == (1 << bits - 1) - offset).all())
    bias = offset if bits == 8 and not symmetric else 0

    def source(expert: int, rows: slice) -> dict[str, Any]:
        return {
            "codes": unpack(raw.first[expert].T[rows], bits),
            "zeros": zeros[expert, rows] + (offset - bias),
            "scales": scales[expert].T[rows],
        }

    fields = {"symmetric": symmetric, "zero_bias": bias, "scale": short_name(scales.dtype)}
    groups = _Groups(raw, ("scales", "g_idx"), k, scales.shape[1], g_idx, group)
    kind = raw.type(f"int{bits}", n, k, **fields, **groups.fields)
    return raw.weight(kind, groups.in_order(source), permutation=groups.permutation)


def _unwrapped(words: Any, bits: int) -> Any:
    """GPTQModel takes 1 from all of a word's fields at once, so that a 0 borrows from the next.

    Fields that straddle words wrap one by one.
    """
    if 32 % bits:
        return unpack(words, bits) + 1 & (1 << bits) - 1
    return unpack(words + np.int32(ones(bits)), bits)


def ones(bits: int) -> int:
    """A word whose every field is 1."""
    return 0xFFFFFFFF // ((1 << bits) - 1)


def from_compressed_tensors(
    weight_packed: Any,
    weight_scale: Any,
    weight_shape: Any,
    *,
    weight_zero_point: Any = None,
    weight_g_idx: Any = None,
    bits: int = 4,
    group: int | None = None,
    **inputs: Any,
) -> Weight:
    """The format "pack-quantized": int32 [N, K * bits/32], [N, groups], and the sizes (N, K).

    Zero points are int32 [N * bits/32, groups]. `group` is needed only if the last group is
    partial and there is no `weight_g_idx`. The other options are the `input_*` of `from_int8`.
    """
    _check_bits(bits, 2, 3, 4, 5, 6, 8)
    raw = Raw("weight_packed", weight_packed, *_WORDS)
    shape = weight_shape
    if arrays.family_of(shape):
        shape = raw.host("weight_shape", shape, ("i32", "i64")).tolist()
    match shape:
        case [[_, _] as first, *_] if list(shape) == [first] * raw.experts:
            shape = first
    match shape:
        case [*_, numbers.Integral(), numbers.Integral()]:
            n, k = map(int, shape[-2:])
        case _:
            n, k = 0, 0
    if (n, _words(k, bits)) != (raw.rows, raw.columns):
        raise ArgumentError(
            f"weight_shape: expected the sizes (N, K) of {raw.rows} rows of {raw.columns} words"
            f" of {bits}-bit numbers, as weight_packed has, got {shape}"
        )
    scales = raw.per_row("weight_scale", weight_scale, FLOATS)
    count, per_group = scales.shape[2], {"scales": scales}
    if weight_zero_point is not None:
        words = raw.array("weight_zero_point", weight_zero_point, _WORDS, _words(n, bits), count)
        per_group["zeros"] = unpack(words.swapaxes(1, 2), bits).swapaxes(1, 2)

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = {name: array[expert, rows] for name, array in per_group.items()}
        return found | {"codes": unpack(raw.first[expert, rows], bits)[:, :k]}

    groups = _Groups(raw, ("weight_scale", "weight_g_idx"), k, count, weight_g_idx, group)
    scheme, extras = input_scheme(raw, **inputs)
    fields = {"symmetric": weight_zero_point is None, "scale": short_name(scales.dtype)}
    kind = raw.type(f"int{bits}", n, k, inputs=scheme, **fields, **groups.fields)
    return raw.weight(kind, groups.in_order(source), permutation=groups.permutation, **extras)


class _Groups:
    """Sorts the columns by their groups, if `g_idx` has those out of order."""

    def __init__(
        self, raw: Raw, names: tuple[str, str], k: int, count: int, g_idx: Any, group: int | None
    ) -> None:
        self.permutation: Any = None
        self._grouping: Grouping | None = None
        if g_idx is None or 0 in shape_of(names[1], g_idx) or raw.device == "meta":
            self.fields: dict[str, Any] = {"group": group_of(names[0], k, count, group)}
            return
        most = k if group is None else group_of(names[0], k, count, group) or k
        of_column = raw.array(names[1], g_idx, ("i32", "i64"), k)
        if wrong := of_column[(of_column < 0) | (of_column >= count)][:1].tolist():
            raise ArgumentError(
                f"{names[1]}: expected groups from 0 to {count - 1}, as {names[0]} has,"
                f" got {wrong[0]}"
            )
        if (largest := max(np.bincount(own).max() for own in of_column)) > most:
            raise ArgumentError(
                f"{names[1]}: expected at most {most} columns in a group, got {largest}"
            )
        self._grouping = Grouping(of_column)
        self.fields, self.permutation = self._grouping.fields, self._grouping.permutation

    def in_order(self, source: RowSource) -> RowSource:
        if (grouping := self._grouping) is None:
            return source
        return lambda expert, rows: grouping.arranged(expert, source(expert, rows))


def unpack(words: Any, bits: int) -> Any:
    """The last axis is a stream of fields, the lowest bits first. Gives a byte for each."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return split_bits(data, bits)
    starts = np.arange(8 * data.shape[-1] // bits) * bits
    low, high = (data.take(starts // 8 + i, axis=-1, mode="clip") for i in (0, 1))
    pairs = low | high.astype(np.uint16) << 8
    return (pairs >> (starts % 8).astype(np.uint16)).astype(np.uint8) & (1 << bits) - 1


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _check_bits(bits: object, *known: int) -> None:
    if type(bits) is not int or bits not in known:
        raise UnsupportedError(f"bits: expected one of {', '.join(map(str, known))}, got {bits!r}")
