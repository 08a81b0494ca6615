"""Several weights as one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernmill.errors import ArgumentError
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weight import RowSource, Weight, assemble


def stack(weights: Sequence[Weight]) -> Weight:
    """Matrices [N, K] of one encoding as experts [E, N, K]."""
    kind = _common_type(weights, lambda shape: shape)
    if len(kind.shape) != 2:
        raise ArgumentError(f"weights: expected matrices [N, K], got {kind}")
    sources, extras = zip(*(_read_as(kind, weight) for weight in weights), strict=True)
    joined = {name: np.concatenate([own[name] for own in extras]) for name in extras[0]}
    kind = replace(kind, shape=(len(weights), *kind.shape))
    return _like(weights[0], kind, lambda expert, rows: sources[expert](0, rows), joined)


def cat(weights: Sequence[Weight]) -> Weight:
    """Weights of one encoding, joined along N, as for a fused projection.

    They then share their input, so a static scale for it becomes one that covers all their ranges.
    """
    kind = _common_type(weights, lambda shape: (*shape[:-2], 1, shape[-1]))
    sources, extras = zip(*(_read_as(kind, weight) for weight in weights), strict=True)
    edges = np.cumsum([0, *(weight.shape[-2] for weight in weights)]).tolist()

    def source(expert: int, rows: slice) -> dict[str, Any]:
        pieces = [
            read(expert, slice(max(rows.start, start) - start, min(rows.stop, stop) - start))
            for read, start, stop in zip(sources, edges, edges[1:], strict=False)
            if start < rows.stop and rows.start < stop
        ]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    kind = replace(kind, shape=(*kind.shape[:-2], edges[-1], kind.shape[-1]))
    shared = _shared({name: np.stack([own[name] for own in extras]) for name in extras[0]})
    return _like(weights[0], kind, source, shared)


def _common_type(weights: Sequence[Weight], outline: Callable[..., Any]) -> WeightType:
    """Zero points and permutations that only some have are given to all."""
    if not isinstance(weights, Sequence) or {type(weight) for weight in weights} != {Weight}:
        raise ArgumentError(f"weights: expected a list of one or more Weights, got {weights!r}")
    types = [weight._type for weight in weights]
    bare: dict[str, Any] = {"symmetric": True, "zero_bias": 0, "permuted": False}
    first, *others = (replace(kind, shape=outline(kind.shape), **bare) for kind in types)
    biases = {kind.zero_bias for kind in types if not kind.symmetric}
    for weight, other in zip(weights[1:], others, strict=True):
        if other != first or weight.device != weights[0].device or len(biases) > 1:
            raise ArgumentError(f"weights: expected ones like {weights[0]}, got {weight}")
    permuted = any(kind.permuted for kind in types)
    return replace(first, symmetric=not biases, zero_bias=sum(biases), permuted=permuted)


def _read_as(kind: WeightType, weight: Weight) -> tuple[RowSource, dict[str, Any]]:
    read, extras = weight._rows(), weight._extras()
    if kind.permuted and weight.device != "meta":
        experts = math.prod(kind.shape[:-2])
        extras.setdefault("permutation", np.tile(np.arange(kind.shape[-1]), (experts, 1)))

    def source(expert: int, rows: slice) -> dict[str, Any]:
        found = read(expert, rows)
        if "zeros" in kind.parts and "zeros" not in found:
            found["zeros"] = np.full(found["scales"].shape, kind.zero - kind.zero_bias, np.uint8)
        return found

    return source, extras


def _shared(extras: dict[str, Any]) -> dict[str, Any]:
    """From arrays whose first axis runs over the weights."""
    shared = {name: array[0] for name, array in extras.items()}
    differing = {name for name, array in extras.items() if (array != shared[name]).any()}
    if "permutation" in differing:
        raise ArgumentError("weights: expected one order of columns (g_idx) for all, got several")
    if differing and "input_zero" in extras:
        low = ((-128 - extras["input_zero"]) * extras["input_scale"]).min(0)
        high = ((127 - extras["input_zero"]) * extras["input_scale"]).max(0)
        shared["input_scale"] = (high - low) / 255
        shared["input_zero"] = np.rint(-128 - low / shared["input_scale"])
    elif differing:
        shared["input_scale"] = extras["input_scale"].max(0)
    return shared


def _like(first: Weight, kind: WeightType, source: RowSource, extras: dict[str, Any]) -> Weight:
    return assemble(kind, first.layout, source, first._family, first.device, extras)
