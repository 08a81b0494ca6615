"""Quantizes a weight, lays its arrays out, and decodes its rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernmill.runtime.weight import parse_descriptor
from kernmill.runtime.weights import layouts
from kernmill.runtime.weights.formats import Element
from kernmill.runtime.weights.quantize import SAFE_PEAK
from kernmill.runtime.weights.tiling import Tiling
from kernmill.targets import Target
from kernmill.templates.gemm.plain import position
from kernmill.templates.gemm.problem import Problem
from kernmill.templates.kernel import Call, Launch, bad_index, sole_kernels, team_for
from kernmill.templates.operands import dense_strides

_TEAM = 256
_TYPICAL_ROW = 2048


def _steps(element: Element) -> list[tuple[str, int]]:
    """Each code in the order of its value, with the largest f32 that still rounds to the last."""
    is_e2m1 = element.dtype == "fp4"  # Only its magnitudes, whose ties go to even codes.
    order = np.argsort(element.table[:8] if is_e2m1 else element.table).tolist()
    values, steps = np.array(element.table)[order], [("", order[0])]
    for middle, code in zip((values[1:] + values[:-1]) / 2, order[1:], strict=True):
        edge = np.float32(middle)
        if edge > middle or (is_e2m1 and code % 2 == 0):
            edge = np.nextafter(edge, np.float32(-np.inf))
        steps.append((f"{float(edge).hex()}f", code))
    return steps


def _quantize_weight(call: Call, target: Target) -> Iterator[Launch]:
    kind = parse_descriptor(call["kind"])[0]
    constants: dict[str, Any] = {"weight": kind, "peak": SAFE_PEAK}
    if kind.element.table:
        constants["steps"] = tuple(_steps(kind.element))
    if kind.spec.power_of_two:
        constants["top_exponent"] = int(math.log2(kind.element.largest))
    yield Launch(
        "quant/weight.cc.j2",
        units=call["x"].shape[0],
        args={n: call[n] for n in ("x", "codes", "scales", "high", "zeros", "row_scales")},
        writes=("codes", "scales", "high", "zeros"),
        constants=constants,
        work=_TYPICAL_ROW,
        team=_TEAM,
    )


def _digits(tiling: Tiling, first: int, sizes: tuple[int, ...]) -> str:
    """The row, or the column, of the entry at `position` in a block, in C++."""
    stored = dense_strides([(tiling.n + tiling.k)[digit] for digit in tiling.order])
    places = dict(zip(tiling.order, stored, strict=True))
    digits = enumerate(zip(sizes, dense_strides(sizes), strict=True), first)
    return " + ".join(f"position / {places[i]} % {size} * {step}" for i, (size, step) in digits)


def _lay_out(call: Call, target: Target) -> Iterator[Launch]:
    tiling, (experts, panels, _, words) = Tiling.parse(call["tiling"]), call["tiled"].shape
    yield Launch(
        "quant/lay_out.cc.j2",
        units=experts * panels,
        args={"plain": call["plain"], "tiled": call["tiled"]},
        writes=("tiled",),
        constants={
            "bits": call["bits"],
            "length": words,
            "row": _digits(tiling, 0, tiling.n),
            "column": _digits(tiling, len(tiling.n), tiling.k),
        },
        work=_TYPICAL_ROW,
        team=_TEAM,
    )


def _decode_rows(call: Call, target: Target) -> Iterator[Launch]:
    weight, values = call["weight"], call["values"]
    arrays = Problem(values, weight, None, values, None).arrays
    parts = [part for part in weight.type.parts.values() if part.per != "row"]
    tilings = {part: layouts.tiling(weight.type, weight.layout, part.name) for part in parts}
    places = tuple((part, tiling.depth, position(tiling)) for part, tiling in tilings.items())
    yield Launch(
        "quant/decode_rows.cc.j2",
        units=values.shape[0],
        args={**arrays, "ids": call["ids"], "values": values},
        writes=("values",),
        constants={"weight": weight.type, "parts": places},
        faults={"BAD_ROW": bad_index(call.op, "ids", "-1 or a row")},
        work=16 * weight.shape[1],
        team=team_for(weight.shape[1]),
    )


KERNELS = sole_kernels("rows", _quantize_weight, _lay_out, _decode_rows)
